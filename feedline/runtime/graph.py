"""Records the training step once as a CUDA graph, and replays it with a single launch.

An eager step launches hundreds of kernels from Python. That takes the host almost as long as a
fast GPU takes to run them, and longer once a loader's threads compete for the GIL and for CUDA's
locks. The GPU then idles between kernels, with its batch ready. A replay needs none of that.

The price: Python code in the step or the model runs only while it is recorded.
"""

import warnings
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from feedline.data.batch import Batch
from feedline.errors import UserError
from feedline.notes import log
from feedline.runtime.learner import Learner, Step

LEAD = 3  # steps that the host may have queued. Each holds a batch in memory until it has run


def record(learner: Learner, train_step: Step) -> Step:
    """A function that does what `train_step` does."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with learner.rehearsal() as inputs:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # which also sets cuDNN and cuBLAS up for this stream
            waits = makes_host_wait(lambda: train_step(learner, inputs, 1))
        torch.cuda.synchronize()
        if waits:
            reason = "The step reads from the GPU, as .item() does, so it cannot be a CUDA graph."
            if learner.cfg.cuda_graph is True:
                raise UserError(f"{reason} Use cuda_graph=false.")
            log.info(reason)
            learner.graphed = False
            return train_step
        log.info("The step is replayed as a CUDA graph. To run its Python too: cuda_graph=false")
        with torch.cuda.graph(graph, stream=stream):
            loss = train_step(learner, inputs, 1)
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


def makes_host_wait(function: Callable[[], object]) -> bool:
    """Find out before recording: a recording that fails leaves CUDA in a bad state."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)
