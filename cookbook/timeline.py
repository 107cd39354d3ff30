"""Draws torch.profiler traces as lanes: what the host, the copy engine and the GPU were doing."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

Event = dict[str, Any]
Spans = list[tuple[float, float]]  # each a start and an end, in milliseconds
Trace = dict[tuple[str, str], Spans]  # by lane and kind

HOST, WAIT = "queueing the step, or ahead of the GPU", "in next(batches)"
COPY, STEP, LOADER = "copy to the GPU", "the step's kernels", "the loader's kernels"
COLOURS = {WAIT: "#d55e00", HOST: "#c4c9cf", COPY: "#e69f00", STEP: "#1f6fb2", LOADER: "#009e73"}
HAIR = 0.05  # ms. A shorter gap is too thin to draw


def read(file: Path) -> Trace:
    events = [e for e in json.loads(file.read_text())["traceEvents"] if e.get("ph") == "X"]
    kernels = [event for event in events if event["cat"] == "kernel"]
    # A CUDA graph may spread its kernels over several streams, but one launch starts them all.
    launches = Counter(kernel["args"]["correlation"] for kernel in kernels)
    step = [kernel for kernel in kernels if launches[kernel["args"]["correlation"]] > 1]
    loader = [kernel for kernel in kernels if launches[kernel["args"]["correlation"]] == 1]
    compute = {kernel["args"]["stream"] for kernel in step}
    waits = [e for e in events if e["cat"] == "user_annotation" and e["name"] == "next batch"]
    copies = [e for e in events if e["cat"] == "gpu_memcpy" and "HtoD" in e["name"]]
    return {
        ("host", HOST): [(spans(waits)[0][0], spans(step)[-1][1])],
        ("host", WAIT): spans(waits),
        ("copy", COPY): spans(copies),
        ("compute", STEP): spans(step),
        ("compute", LOADER): spans([k for k in loader if k["args"]["stream"] in compute]),
        ("side streams", LOADER): spans([k for k in loader if k["args"]["stream"] not in compute]),
    }


def spans(events: list[Event]) -> Spans:
    """In order, and joined where they all but touch."""
    joined: Spans = []
    for start, end in sorted((e["ts"] / 1000, (e["ts"] + e["dur"]) / 1000) for e in events):
        if joined and start - joined[-1][1] < HAIR:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def draw_lanes(axes: Axes, trace: Trace, lanes: list[str], length: float) -> None:
    steps = trace["compute", STEP]
    start = (steps[0][0] + steps[-1][1] - length) / 2
    for (lane, kind), found in trace.items():
        if lane in lanes:
            bars = [(first - start, last - first) for first, last in found]
            row = lanes.index(lane) - 0.4, 0.8
            axes.broken_barh(bars, row, color=COLOURS[kind], linewidth=0, snap=False)
    axes.set(xlim=(0, length), ylim=(len(lanes) - 0.5, -0.5))
    axes.set_yticks(range(len(lanes)), lanes)
    axes.spines[["top", "right"]].set_visible(False)


def draw(files: dict[str, Path], milliseconds: float, path: Path) -> None:
    """A row per trace, all on one scale, from the middle of each."""
    traces = {name: read(file) for name, file in files.items()}
    used = [key for key in next(iter(traces.values())) if any(t[key] for t in traces.values())]
    lanes = list(dict.fromkeys(lane for lane, _ in used))
    figure = Figure(figsize=(9, 0.9 + 1.3 * len(traces)), dpi=120, layout="constrained")
    for axes, (name, trace) in zip(figure.subplots(len(traces), sharex=True), traces.items()):
        draw_lanes(axes, trace, lanes, milliseconds)
        axes.set_title(name, loc="left", fontweight="bold")
    axes.set_xlabel("milliseconds")
    kinds = dict.fromkeys(kind for _, kind in used)
    legend = [Patch(color=COLOURS[kind], label=kind) for kind in kinds]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
