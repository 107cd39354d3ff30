"""cuda_graph=true: records all of `train_step`, and from then on replays it with one launch.

Under DDP the graph holds NCCL's all-reduces too, still overlapped with the backward pass. The price
is that the Python in the step, the task and the model runs no more. Where that can be seen to
matter, the run is refused.
"""

import dis
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor
from torch.optim import Optimizer

from feedline import world
from feedline.checkpoints.state import is_plain, module_of, settings_of
from feedline.errors import UserError
from feedline.graphs import Pace, host_effects, recording, warm_up_steps
from feedline.logs import log

# SyncBatchNorm reads from the GPU here, but leaves that out while it is being recorded.
HARMLESS_READ = torch.nn.modules._functions.__file__  # type: ignore[attr-defined]
Scalars = dict[str, Tensor]
Step = Callable[..., Scalars]


def refusal(obstacle: str) -> UserError:
    return UserError(f"The step cannot be a CUDA graph: {obstacle}. Leave cuda_graph=true out.")


def refusal_of_list(name: str) -> UserError:
    return refusal(f'it reads "{name}", which is a list, and a replay would not get the next one')


def replayed(train_step: Step, cfg: DictConfig) -> Step:
    """Wrap the step so that it is recorded and replayed, or refuse one that cannot be."""
    if not (cfg.optim.get("fused") or cfg.optim.get("capturable")):
        raise refusal("it needs optim.fused=true, or optim.capturable=true")
    if dist.is_initialized() and cfg.backend == "gloo" and cfg.device != "cpu":
        raise refusal("with backend=gloo, its gradients pass through the host")
    if cfg.image_size_schedule:
        raise refusal("image_size_schedule changes the shape of its batch")
    if uses_the_step(train_step):
        raise refusal("it uses `step`, which would keep the value that it was recorded with")
    return WholeStep(train_step)


def uses_the_step(train_step: Step) -> bool:
    """Return whether the function reads its `step` argument."""
    loads = (each for each in dis.get_instructions(train_step) if "LOAD" in each.opname)
    local = (each.argrepr for each in loads if each.opcode in (*dis.haslocal, *dis.hasfree))
    return any("step" in names.split(", ") for names in local)


class WholeStep:
    """Runs the step eagerly during the warm-up, then records it, and then replays it."""

    def __init__(self, train_step: Step) -> None:
        self.train_step, self.signature = train_step, inspect.signature(train_step)
        self.runs, self.rates = 0, list[Tensor]()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Scalars:
        given = self.signature.bind(*args, **kwargs).arguments
        batch = given["batch"] = given["batch"].without_lists(refusal_of_list)
        optimizer = given["optimizer"]
        if (device := batch.tensors()[0].device).type != "cuda":
            return self.train_step(**given)
        self.runs += 1
        to_go = warm_up_steps(device) - self.runs
        with self.rates_on_device(optimizer, device):
            if to_go > 1:
                return self.train_step(**given)
            if to_go == 1:
                return self.inspected(given)
            if to_go == 0:
                self.record(given)
        return self.replay(given)

    @contextmanager
    def rates_on_device(self, optimizer: Optimizer, device: torch.device) -> Iterator[None]:
        """Put the learning rates in tensors while the block runs.

        A graph would record a float. The eager steps get tensors too, so as to round alike.
        """
        groups = optimizer.param_groups
        self.rates = self.rates or [torch.zeros((), device=device) for _ in groups]
        before = [{"lr": group["lr"], "capturable": group.get("capturable")} for group in groups]
        for group, rate in zip(groups, self.rates):
            group.update(lr=rate.fill_(group["lr"]), capturable=True)
        yield
        for group, rate, settings in zip(groups, self.rates, before):
            if group["lr"] is not rate:
                raise refusal("it sets the learning rate")
            group.update(settings)

    def inspected(self, given: dict[str, Any]) -> Scalars:
        """Take an eager step, and refuse if it did anything that a replay would miss."""
        before = python_state(self.train_step, given)
        with host_effects(HARMLESS_READ) as effects:
            scalars = self.train_step(**given)
        effects += changes(before, python_state(self.train_step, given))
        if obstacle := next(filter(None, world.gather(effects)), None):  # all ranks refuse alike
            raise refusal(obstacle[0])
        return scalars

    def record(self, given: dict[str, Any]) -> None:
        log.info("The whole step is replayed as a CUDA graph, so its Python runs no more.")
        self.batch, self.pace = given["batch"].clone(), Pace()
        if dist.is_initialized():
            torch.cuda.synchronize()
            time.sleep(0.3)  # NCCL's watchdog polls each collective until it has seen it end
        with recording(torch.cuda.current_stream()) as self.graph:
            self.scalars = self.train_step(**given | {"batch": self.batch})
        self.recorded = self.conditions(given)

    def conditions(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return what the loop may change between two steps, and a replay would not notice."""
        found = {name: each for name, each in given.items() if name != "step" and is_plain(each)}
        found |= {f"task.{name}": each for name, each in vars(given["task"]).items()}
        groups = given["optimizer"].param_groups
        found["what is frozen"] = [w.requires_grad for group in groups for w in group["params"]]
        for group in settings_of(given["optimizer"])[:1]:
            found |= {f"the optimiser's {k}": group[k] for k in group.keys() - {"lr", "capturable"}}
        return {name: marker_of(each) for name, each in found.items() if name[:6] != "task._"}

    def replay(self, given: dict[str, Any]) -> Scalars:
        assert self.graph
        if changed := changes(self.recorded, self.conditions(given)):
            raise refusal(changed[0].replace("it changes", "the loop or a scheduler changes"))
        self.pace.wait()
        self.batch.copy_(given["batch"])  # a graph always reads and writes the same addresses
        self.graph.replay()
        return {name: value.clone() for name, value in self.scalars.items()}


def python_state(train_step: Step, given: dict[str, Any]) -> dict[str, Any]:
    """Return what lives on the host: the script's variables, and the modules' attributes."""
    state = {name: each for name, each in train_step.__globals__.items() if name[:2] != "__"}
    state |= {f"task.{name}": each for name, each in vars(given["task"]).items()}
    network = getattr(given["model"], "module", given["model"])  # DDP counts its own steps
    modules = (
        *network.named_modules(prefix="model"),
        *module_of(given["task"]).named_modules(prefix="task"),
    )
    for path, module in modules:
        own = vars(module) | dict(module.named_buffers(recurse=False))
        state |= {f"{path}.{name}": each for name, each in own.items()}
    return {name: marker_of(each) for name, each in state.items()}


def marker_of(value: Any) -> Any:
    """Return a token that changes whenever a replay would miss a change of the value."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.is_cuda or value._version
    if type(value) in (list, tuple, dict):
        return [*map(marker_of, value.values() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, int | float | str | None) else None


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return a sentence for each name whose marker differs."""
    names = sorted((name for name in after if after[name] != before.get(name)), key=len)
    return [f"it changes {name}, which a replay would not follow" for name in names]
