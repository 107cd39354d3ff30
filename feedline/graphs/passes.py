"""cuda_graph=auto: replays the model's forward and backward passes, and nothing else.

The step, the task, the optimiser and DDP stay plain Python. The model's own Python does not run in
a replay, so only models that are made wholly of libraries' code are recorded, unless their YAML
file says `static: true`. Whenever a call differs from the recorded one, the model runs eagerly.

A replayed backward pass gives all its gradients at its end, so DDP's all-reduce cannot overlap it.
On several ranks, the passes are therefore replayed only if the host would not keep up otherwise.
"""

import operator
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from feedline import world
from feedline.errors import UserError
from feedline.graphs import (
    EAGER_RUNS,
    HOOKS,
    NewForward,
    Pace,
    hooked,
    host_effects,
    own_code_in,
    recording,
)
from feedline.logs import log

TIMED_RUNS = 3  # on several ranks. They are among the first steps, in which DDP waits anyway
HEAD_START = 100_000_000  # GPU cycles, in which the host can queue a whole forward pass
# The time that a host needs for an eager step under DDP, beside a loader: at least, and per tensor.
HOST_MS, HOST_MS_PER_TENSOR = 22.0, 0.15


class ReplayedPasses(NewForward):
    """Runs the network eagerly until it has been looked at, and then records and replays it."""

    def __init__(self, network: nn.Module, static: bool) -> None:
        super().__init__(network)
        self.eager, self.static = self.__wrapped__, static
        self.conditions: tuple[list[Any], list[Any]] = [], []
        self.runs, self.runs_needed = 0, EAGER_RUNS  # under those conditions
        self.went_backward = False  # through an inspected pass
        self.step_ms: list[float] = []  # as each timed pass suggests
        self.obstacle: str | None = None
        self.passes: Passes | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        images = args[0] if len(args) == 1 and not kwargs and torch.is_grad_enabled() else None
        is_simple = isinstance(images, Tensor) and images.is_cuda and not images.requires_grad
        busy = torch.cuda.is_current_stream_capturing() or (self.passes and self.passes.in_use())
        if images is None or not is_simple or busy or is_checkpointed() or self.obstacle:
            return self.eager(*args, **kwargs)

        if not self.same_conditions(images):
            self.runs, self.passes, self.went_backward, self.step_ms = 0, None, False, []
        self.runs += 1
        if not self.passes and self.runs <= self.runs_needed:
            return self.inspected(images) if self.runs == self.runs_needed else self.eager(images)
        if world.size() > 1 and len(self.step_ms) < TIMED_RUNS:
            return self.timed(images)
        if not self.passes and not self.went_backward:  # cuDNN cannot search in a recording
            return self.inspected(images)
        if not self.passes:
            if self.runs_needed == EAGER_RUNS:
                log.info("The model's forward and backward passes are replayed as CUDA graphs.")
            self.passes = Passes(self.module, images)
            self.runs_needed *= 2  # a model that keeps changing is recorded ever more rarely
        outputs = Replay.apply(self.passes, images, *self.passes.weights)
        return tree_unflatten([outputs], self.passes.container)

    def same_conditions(self, images: Tensor) -> bool:
        """As at the last call: the input, the precision, and all that the modules hold."""
        held: list[Any] = []
        values: list[Any] = [images.shape, images.stride(), images.dtype]
        values += torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        values += [len(getattr(nn.modules.module, f"_global{hooks}")) for hooks in HOOKS]
        for module in self.module.modules():
            own = vars(module)
            held += own.values()
            values += [len(own[hooks]) for hooks in HOOKS]
            for tensor in *own["_parameters"].values(), *own["_buffers"].values():
                if tensor is not None:
                    held.append(tensor)
                    values += tensor.data_ptr(), tensor.requires_grad
        (held_before, values_before), self.conditions = self.conditions, (held, values)
        same_objects = len(held) == len(held_before) and all(map(operator.is_, held, held_before))
        return same_objects and values == values_before

    def inspected(self, images: Tensor) -> Any:
        """An eager pass, which shows whether the next can be recorded."""
        with host_effects() as effects:
            outputs = self.eager(images)
        if hooked(self.module):
            effects.append("it has hooks")
        if not self.static and (name := own_code_in(self.module)):
            effects.append(
                f"a replay would skip the Python in {name}. If that runs the same kernels at every "
                "step and does nothing else, add ++model.static=true"
            )
        if torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled():
            effects.append("autocast's cache is on")
        only, *others = tree_leaves(outputs) or [None]  # torchvision's segmenters put it in a dict
        if others or not isinstance(only, Tensor) or not only.requires_grad:
            effects.append("its output is not one tensor with a gradient")
        else:
            only.register_hook(self.backward_watcher())
        if effects:
            self.give_up(effects[0])
        return outputs

    def timed(self, images: Tensor) -> Any:
        """An eager pass, which shows whether the GPU's step is long enough for the host."""
        stream = torch.cuda.current_stream()
        torch.cuda._sleep(HEAD_START)  # or the GPU would wait for the host, and seem slower
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        outputs = self.eager(images)
        end = stream.record_event(torch.cuda.Event(enable_timing=True))
        end.synchronize()
        self.step_ms.append(3 * start.elapsed_time(end))  # the backward pass takes twice as long
        if len(self.step_ms) == TIMED_RUNS:
            log.debug(f"The GPU needs about {min(self.step_ms):.0f} ms for a step.")
            tensors = len(list(self.module.parameters()))
            if min(self.step_ms) >= max(HOST_MS, HOST_MS_PER_TENSOR * tensors):
                self.give_up("the host keeps up, and the all-reduce now overlaps the backward pass")
        return outputs

    def backward_watcher(self) -> Callable[[Tensor], None]:
        calls = []

        def watch(_gradient: Tensor) -> None:
            calls.append(True)
            self.went_backward = True
            if len(calls) > 1 or torch.is_grad_enabled():
                self.give_up("the step goes backward through it twice")

        return watch

    def give_up(self, obstacle: str) -> None:
        if not self.obstacle:
            log.info(f"The model is not replayed as a CUDA graph: {obstacle}.")
        self.obstacle = obstacle


def is_checkpointed() -> bool:
    """Return whether torch.utils.checkpoint makes this call, now or again in the backward pass."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return has_hooks or torch._C._current_graph_task_id() != -1


class Turn:
    """Lives from a forward replay until its backward pass has run, or can no longer run."""


class Passes:
    """The two graphs. A graph always reads and writes the same addresses, which these hold."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
        # The same memory under new names, so that DDP's hooks and the user's are not recorded.
        aliases: dict[str, Tensor] = {
            name: nn.Parameter(each.detach()) for name, each in trained.items()
        }
        self.images, stream = images.clone(), recording_stream(images.device)
        with recording(stream) as self.forward:
            (outputs,), self.container = tree_flatten(
                functional_call(network, aliases, self.images)
            )
        self.outputs, self.gradient = outputs.detach(), torch.empty_like(outputs)
        pool = self.forward.pool()
        with torch.autocast("cuda", enabled=False), recording(stream, pool) as self.backward:
            found = torch.autograd.grad(
                outputs, [*aliases.values()], self.gradient, allow_unused=True
            )
        self.weights = [weight for weight, each in zip(trained.values(), found) if each is not None]
        self.gradients = [each for each in found if each is not None]
        self.in_use: Callable[[], Turn | None] = lambda: None
        self.pace = Pace()


@cache
def recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay(torch.autograd.Function):
    """To autograd, the whole model is this one operation. It hands out only copies."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, images: Tensor, *_weights: Tensor) -> Tensor:
        ctx.passes, ctx.turn = passes, Turn()
        passes.in_use = weakref.ref(ctx.turn)
        passes.pace.wait()
        passes.images.copy_(images)
        passes.forward.replay()
        return passes.outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        if ctx.turn is None or torch.is_grad_enabled():
            raise UserError(
                "The step now goes backward through the model twice, which a CUDA graph cannot do. "
                "Continue the run with cuda_graph=false."
            )
        ctx.turn, passes = None, ctx.passes
        passes.gradient.copy_(gradient)
        passes.backward.replay()
        return None, None, *torch._foreach_mul(passes.gradients, 1)  # copies all in one kernel
