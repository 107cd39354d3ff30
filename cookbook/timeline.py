"""Draws torch.profiler traces as lanes: what the host, the copy engine and the GPU were doing."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

Spans = list[tuple[float, float]]  # each a start and an end, in milliseconds
KINDS = {  # the lane, and the colour
    "in next(batches)": ("host", "#d55e00"),
    "queueing the step, or ahead of the GPU": ("host", "#c4c9cf"),
    "copy to the GPU": ("copy", "#e69f00"),
    "the step's kernels": ("compute", "#1f6fb2"),
    "the loader's kernels": ("side streams", "#009e73"),
}


def read(trace: Path) -> dict[str, Spans]:
    """The spans of each of KINDS."""
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e.get("ph") == "X"]
    kernels = [event for event in events if event["cat"] == "kernel"]
    # A CUDA graph may spread its kernels over several streams, but one launch starts them all.
    launches = Counter(kernel["args"]["correlation"] for kernel in kernels)
    step = [kernel for kernel in kernels if launches[kernel["args"]["correlation"]] > 1]
    loader = [kernel for kernel in kernels if launches[kernel["args"]["correlation"]] == 1]
    compute_streams = {kernel["args"]["stream"] for kernel in step}
    host = [event for event in events if event["cat"] == "user_annotation"]
    waits = spans([event for event in host if event["name"] == "next batch"])
    found = [
        waits,
        [(before[1], after[0]) for before, after in pairwise(waits)],
        spans([e for e in events if e["cat"] == "gpu_memcpy" and "HtoD" in e["name"]]),
        spans(step + [k for k in loader if k["args"]["stream"] in compute_streams]),
        spans([kernel for kernel in loader if kernel["args"]["stream"] not in compute_streams]),
    ]
    return dict(zip(KINDS, found))


def spans(events: list[dict[str, Any]]) -> Spans:
    return sorted((event["ts"] / 1000, (event["ts"] + event["dur"]) / 1000) for event in events)


def draw_lanes(axes: Axes, trace: dict[str, Spans], start: float, length: float) -> None:
    lanes = list(dict.fromkeys(lane for lane, _ in KINDS.values()))
    for kind, (lane, colour) in KINDS.items():
        bars = [(first - start, last - first) for first, last in trace[kind]]
        axes.broken_barh(
            bars, (lanes.index(lane) - 0.4, 0.8), color=colour, linewidth=0, snap=False
        )
    axes.set(xlim=(0, length), ylim=(len(lanes) - 0.5, -0.5))
    axes.set_yticks(range(len(lanes)), lanes)
    axes.spines[["top", "right"]].set_visible(False)


def draw(traces: dict[str, Path], milliseconds: float, path: Path) -> None:
    """A row per trace, all on one scale, from the middle of each."""
    figure = Figure(figsize=(9, 0.9 + 1.3 * len(traces)), dpi=120, layout="constrained")
    for axes, (name, file) in zip(figure.subplots(len(traces), sharex=True), traces.items()):
        trace = read(file)
        busy = trace["the step's kernels"]
        draw_lanes(axes, trace, (busy[0][0] + busy[-1][1] - milliseconds) / 2, milliseconds)
        axes.set_title(name, loc="left", fontweight="bold")
    axes.set_xlabel("milliseconds")
    legend = [Patch(color=colour, label=kind) for kind, (_, colour) in KINDS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
