"""Puts torch.compile's version of `forward` in place of the model's own, for training.

The model stays the same object, so its state dict, its copies and its hooks are the ordinary ones.
Any call that the compiled code would not treat as eager code does runs eagerly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline import world
from feedline.errors import message_of
from feedline.graphs import NewForward, hooked
from feedline.logs import log

IN_BLOCKS = 0.8  # the share of the weights that blocks must hold, for the rest to stay eager
VERSIONS = 8  # of each part, as for other sizes or attributes. Further ones run eagerly


def compile_in_place(network: nn.Module) -> None:
    """Compile each of the network's repeated blocks or, if it has none, the whole of it."""
    parts, compiler = repeated_blocks(network) or [network], Compiler()
    torch.compiler.reset()  # or the earlier jobs of a sweep would count towards the limit
    torch._dynamo.config.recompile_limit = VERSIONS * len(parts)  # the blocks share one limit
    torch._dynamo.config.suppress_errors = True  # code that it cannot trace runs eagerly
    torch._dynamo.config.optimize_ddp = False  # Compiler cuts the graph, once it has seen it whole
    torch._functorch.config.force_non_lazy_backward_lowering = True  # so that it fails in Compiler
    torch._functorch.config.donated_buffer = False  # or a step could not use retain_graph=True
    for part in parts:
        part.forward = CompiledForward(part, compiler)
    network.forward = InputCheck(network, compiler)
    what = "the model" if parts == [network] else f"the model's {len(parts)} blocks"
    log.info(f"The first step compiles {what}. That can take a minute, unless it is cached.")


def repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the blocks of a model that is mostly stacks of equal ones, as a transformer is.

    Equal blocks share their compiled code, so twelve take little longer to compile than one.
    """

    def stacked_in(module: nn.Module) -> list[nn.Module]:
        children = list(dict.fromkeys(module.children()))
        kinds = {(type(each), *(weight.shape for weight in each.parameters())) for each in children}
        is_stack = isinstance(module, nn.Sequential | nn.ModuleList) and len(children) > 1
        if is_stack and len(kinds) == 1:
            return children
        return [block for child in children for block in stacked_in(child)]

    blocks = stacked_in(network)
    inside, total = (
        sum(weight.numel() for weight in each.parameters())
        for each in (nn.ModuleList(blocks), network)
    )
    return blocks if inside >= IN_BLOCKS * total else []


class Compiler:
    """PyTorch's compiler, Inductor, as a backend that gives up where it would raise."""

    def __init__(self) -> None:
        self.has_given_up = False

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        """Compile a traced graph. On several ranks, cut it at DDP's buckets, for the overlap."""
        from torch._dynamo.backends.distributed import DDPOptimizer  # here: it is slow to import

        # Compiled code gives an output that the loss leaves out a gradient of zero, and weight
        # decay then moves its weights. See github.com/pytorch/pytorch/issues/131794.
        results = graph.graph.output_node().all_input_nodes
        outputs = [node.meta.get("example_value") for node in results]
        if sum(isinstance(each, Tensor) and each.requires_grad for each in outputs) > 1:
            log.info("A part of the model runs eagerly: several of its outputs need gradients.")
            return graph.forward
        if world.size() > 1 and (ddp := DistributedDataParallel._get_active_ddp_module()):
            return DDPOptimizer(ddp.bucket_bytes_cap, self.lower).compile_fn(graph, inputs)
        return self.lower(graph, inputs)

    def lower(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        """Have Inductor generate the code for a graph, or for one piece of it."""
        from torch._inductor import compile as inductor  # here: it is slow to import

        try:  # With fallback_random, dropout draws the numbers that it would draw eagerly.
            return inductor(graph, inputs, {"fallback_random": True})  # type: ignore[arg-type]
        except (torch._dynamo.exc.RestartAnalysis, torch.OutOfMemoryError):
            raise
        except Exception as error:  # as without a C compiler
            self.give_up(f"compiling it failed. {message_of(error).splitlines()[0]:.200}")
            return graph.forward

    def give_up(self, why: str) -> None:
        if not self.has_given_up:
            log.warning(f"The model runs eagerly from here on, since {why}")
        self.has_given_up = True


class CompiledForward(NewForward):
    """Runs compiled code in training, and the original in validation or while there are hooks."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        super().__init__(module)
        self.compiler = compiler
        # Each size gets its own code, which is faster than one for any size.
        self.compiled = torch.compile(self.__wrapped__, backend=compiler, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiler.has_given_up or not torch.is_grad_enabled() or hooked(self.module):
            return self.__wrapped__(*args, **kwargs)
        return self.compiled(*args, **kwargs)


class InputCheck(NewForward):
    """Stops compiling for a gradient penalty, since compiled code has no second derivative."""

    def __init__(self, network: nn.Module, compiler: Compiler) -> None:
        super().__init__(network)
        self.compiler = compiler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Tensor) and each.requires_grad for each in args):
            self.compiler.give_up("its input needs a gradient.")
        return self.__wrapped__(*args, **kwargs)
