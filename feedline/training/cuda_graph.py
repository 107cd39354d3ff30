"""Records the training step once as a CUDA graph, and replays it with a single launch.

An eager step launches hundreds of kernels from Python. That takes the host almost as long as a
fast GPU takes to run them, and longer beside a loader. The GPU then idles between kernels, with its
batch ready. A replay needs none of that. Under DDP the graph holds NCCL's all-reduces too, still
overlapped with the backward pass.

The price: Python code in the step or the model runs only while it is recorded.
"""

import time
from collections import deque
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from feedline import world
from feedline.data.batch import Batch
from feedline.errors import UserError, message_of
from feedline.logs import log
from feedline.training import graph_safety
from feedline.training.learner import Learner, Step
from feedline.training.rehearsal import rehearsal

LEAD = 3  # steps that the host may be ahead. A queued step's batch takes up GPU memory
DDP_TIMED_STEPS = 10  # DDP times its first steps with events that a graph cannot hold
RECORDED: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


def record_if_safe(learner: Learner, train_step: Step) -> Step:
    """A replay of `train_step` or, with the reason logged, itself. All ranks choose alike."""
    cfg, forced = learner.cfg, learner.cfg.cuda_graph is True
    from_timm = hasattr(learner.module, "pretrained_cfg")
    if not (cfg.model.get("static", from_timm) if cfg.cuda_graph == "auto" else forced):
        return train_step
    if learner.device.type != "cuda" and (cfg.optim.get("fused") or not forced):
        return train_step

    if not cfg.optim.get("fused"):
        obstacle: str | None = "it needs optim.fused=true"
    elif dist.is_initialized() and cfg.backend == "gloo":
        obstacle = "with backend=gloo, its gradients pass through the host"
    else:
        mine = graph_safety.obstacle(learner, train_step, python_may_change=forced)
        obstacle = next(filter(None, world.gather(mine)), None)
    if not obstacle:
        log.info("The step is replayed as a CUDA graph. cuda_graph=false runs it as plain Python.")
        return record(learner, train_step)
    if forced:
        raise UserError(f"The step cannot be a CUDA graph: {obstacle}. Or use cuda_graph=false.")
    log.info(f"The step cannot be a CUDA graph: {obstacle}.")
    return train_step


def record(learner: Learner, train_step: Step) -> Step:
    """A function that does what `train_step` does."""
    graph, stream, learner.graphed = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), True
    with rehearsal(learner) as inputs:
        if dist.is_initialized():
            for _ in range(DDP_TIMED_STEPS):
                train_step(learner, inputs, 1)
            torch.cuda.synchronize()
            time.sleep(0.3)  # NCCL's watchdog polls each collective until it has seen it end
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                loss = train_step(learner, inputs, 1)
        except RuntimeError as error:
            reason = message_of(error).splitlines()[0]
            raise UserError(
                f"Recording the step as a CUDA graph failed. {reason}\nUse cuda_graph=false."
            ) from error
    RECORDED.add(graph)
    queued: deque[torch.cuda.Event] = deque()

    def replay(learner: Learner, batch: Batch, step: int) -> Tensor:
        if len(queued) == LEAD:
            queued.popleft().synchronize()
        learner.begin_step(step)
        inputs.images.copy_(batch.images)  # a graph always reads and writes the same addresses
        inputs.targets.copy_(batch.targets)
        graph.replay()
        queued.append(torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))
        return loss.clone()

    return replay


def release_all() -> None:
    """NCCL will not shut down while a graph still holds one of its collectives."""
    for graph in RECORDED:
        torch.cuda.synchronize()
        graph.reset()
