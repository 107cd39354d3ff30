"""report.html: one file that opens offline. template.html has its layout."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from feedline.censor import censored
from feedline.config.resolve import RISING
from feedline.files import write_atomically
from feedline.logger import BY_CLASS
from feedline.report import findings, pictures
from feedline.run.summary import Outcome, scores_by_class

SHARES = {
    "of_ceiling": "Training",
    "lost_to_data": "Waiting for data",
    "lost_to_host": "Slower steps",
    "lost_to_ranks": "Other ranks",
}


def write(outcome: Outcome) -> Path:
    """Write report.html in the run folder, and return its path."""
    folder, cfg = Path(outcome.cfg.run_dir), outcome.cfg
    summary = json.loads((folder / "summary.json").read_text())
    history = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    command = folder / "command.txt"
    hidden = {"count", "top5"} if len(outcome.dataset.classes) <= 5 else {"count"}  # it is 100
    scores = format_scores(summary["val"], hidden)
    charted = [name for name in scores if name not in ("loss", "mse")][:3]
    content: dict[str, Any] = {
        "cfg": cfg,
        "name": folder.name,
        "root": cfg.data.root.removeprefix(f"{Path.cwd()}/"),
        "summary": summary,
        "scores": scores,
        "test": format_scores(summary.get("test", {}), hidden),
        "by_class": scores_by_class(summary),
        "curves": pictures.curves(history, charted) if cfg.mode == "train" else [],
        "shares": {words: summary[key] for key, words in SHARES.items() if key in summary},
        "advice": outcome.advice,
        "batch": pictures.of_batch(outcome.images) if outcome.images is not None else [],
        "command": command.read_text(errors="replace").strip() if command.exists() else "",
        "found": findings.of(outcome),
    }
    text = Path(__file__).with_name("template.html").read_text(encoding="utf-8")
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=censored
    )
    page = jinja.from_string(text).render(content)
    write_atomically(folder / "report.html", page.encode(errors="backslashreplace"))
    return folder / "report.html"


def format_scores(scores: dict[str, float], hidden: set[str]) -> dict[str, str]:
    """Return the scores to show, as text. The built-in ones that rise are all in percent."""
    shown = {k: v for k, v in scores.items() if k not in hidden and not k.startswith(BY_CLASS)}
    return {k: f"{v:.1f} %" if k in RISING else f"{v:.4g}" for k, v in shown.items()}
