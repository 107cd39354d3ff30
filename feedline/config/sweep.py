"""A sweep (-m): a folder for each job, named by what differs, and a table of the results."""

import json
import os
import re
import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from feedline.config.nodes import new_folder

LONGEST_NAME = 120


class Sweep:
    def __init__(self) -> None:
        self.default = new_folder()
        self.jobs: dict[str, Path] = {}  # their folders, by name
        self.last_number: int | None = None

    def folder(self, run_dir: str | None, number: int, overrides: list[str]) -> Path:
        """For the next job. Its overrides that were not typed just so are those that vary."""
        varying = [each.lstrip("+") for each in overrides if not was_typed(each)]
        name = ",".join(varying) or f"job={number}"
        name += f",job={number}" * (name in self.jobs)
        plain = re.sub(r"[^\w.,=+-]+", "_", name)
        if plain != name or len(name.encode()) > LONGEST_NAME:  # two names must not become one
            start = plain.encode()[:LONGEST_NAME].decode(errors="ignore")
            plain = f"{start}~{zlib.crc32(os.fsencode(name)):08x}"
        numbered = Path(run_dir or self.default, str(number)).absolute()
        begun = numbered.is_dir() and not numbered.is_symlink()  # by an earlier release
        self.last_number = number
        self.jobs[name] = numbered if begun else numbered.with_name(plain)
        return self.jobs[name]

    def link(self, number: int) -> None:
        """The last job's folder can also be found by its number."""
        if number != self.last_number:  # it failed before it had one
            return
        *_, folder = self.jobs.values()
        with suppress(OSError):
            if (numbered := folder.with_name(str(number))).is_symlink():
                numbered.unlink()
            if folder.is_dir():
                numbered.symlink_to(folder.name)

    def last_score(self) -> float | None:
        return best_of([*self.jobs.values()][-1]).get("score")

    def table(self) -> str:
        """The best first."""
        results = [(best, name) for name, folder in self.jobs.items() if (best := best_of(folder))]
        results.sort(key=lambda result: -result[0]["merit"])
        lines = [
            f"{best['monitor']} {best['score']:<10.5g} at step {best['step']:<8} {name}"
            for best, name in results
        ]
        return "\n".join(["\nThe sweep's results, best first:", *lines]) if lines else ""


def was_typed(override: str) -> bool:
    """Hydra writes each value anew, so they are compared once parsed."""
    return any(parsed(override) == parsed(argument) for argument in sys.argv[1:])


@cache
def parsed(override: str) -> Any:
    with suppress(HydraException):
        found = OverridesParser.create().parse_override(override)
        return None if found.is_sweep_override() else (found.key_or_group, found.value())
    return None


def best_of(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    return json.loads(path.read_text()).get("best", {}) if path.exists() else {}
