"""Gives each job of a sweep (-m) a folder, named by what differs, and prints a table of results."""

import json
import math
import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from feedline.config.resolve import new_folder
from feedline.config.secrets import public_override
from feedline.distributed.failures import exit_code, is_first
from feedline.distributed.signals import Stopped

LONGEST_NAME = 120  # bytes, of a job's folder


class Sweep:
    """The jobs of one command with -m. One that fails does not stop the others."""

    def __init__(self) -> None:
        self.default = new_folder()
        self.jobs: dict[str, Path] = {}  # their folders, by name
        self.current: Path | None = None  # the folder of the job in hand, once it has one
        self.failed: list[str] = []

    def run(self, job: Callable[[], None]) -> float | None:
        """Run a job, and return its monitored score, which Hydra's sweepers optimise."""
        number, self.current = HydraConfig.get().job.num, None
        try:
            job()
        except (Stopped, KeyboardInterrupt) as stop:
            sys.exit(exit_code(stop))
        except (Exception, SystemExit) as error:
            if isinstance(report := exit_code(error), str):
                print(report, file=sys.stderr)
            self.failed.append(f"#{number}")
            return math.nan
        finally:
            if self.current and is_first():
                link(self.current, number)
        return self.current and best_of(self.current).get("score")

    def finish(self) -> None:
        """Print the table, and exit with an error if any job has failed."""
        if is_first() and (table := self.table()):
            print(table)
        if self.failed:  # the other jobs have still run
            sys.exit(f"Error: these jobs of the sweep failed: {', '.join(self.failed)}")

    def folder(self, run_dir: str | None, number: int, overrides: list[str]) -> Path:
        """Return the next job's folder, named by its overrides that the sweep varies."""
        same = [parsed(argument) for argument in sys.argv[1:]]  # Hydra writes an override anew
        varying = [public_override(o).lstrip("+") for o in overrides if parsed(o) not in same]
        name = ",".join(varying) or f"job={number}"
        name += f",job={number}" * (name in self.jobs)
        plain = re.sub(r"[^\w.,=+-]+", "_", name)
        if plain != name or len(name.encode()) > LONGEST_NAME:  # two names must not become one
            start = plain.encode()[:LONGEST_NAME].decode(errors="ignore")
            plain = f"{start}~{zlib.crc32(os.fsencode(name)):08x}"
        numbered = Path(run_dir or self.default, str(number)).absolute()
        begun = numbered.is_dir() and not numbered.is_symlink()  # by an earlier release
        self.current = self.jobs[name] = numbered if begun else numbered.with_name(plain)
        return self.current

    def table(self) -> str:
        """Return a line for each job that has a score, the best first."""
        results = [(best, name) for name, folder in self.jobs.items() if (best := best_of(folder))]
        results.sort(key=lambda result: -result[0]["merit"])
        lines = [
            f"{best['monitor']} {best['score']:<10.5g} at step {best['step']:<8} {name}"
            for best, name in results
        ]
        return "\n".join(["\nThe sweep's results, best first:", *lines]) if lines else ""


def link(folder: Path, number: int) -> None:
    """Link a job's number to its folder, unless the user has taken that name."""
    numbered = folder.with_name(str(number))
    with suppress(OSError):
        if numbered.is_symlink() and re.fullmatch(r"[^/]+=[^/]*", os.readlink(numbered)):
            numbered.unlink()  # it leads to the job of an earlier sweep
        if folder.is_dir():
            numbered.symlink_to(folder.name)


def parsed(override: str) -> Any:
    """Return an override's key and value, or None if it is a sweep or no override at all."""
    with suppress(HydraException):
        found = OverridesParser.create().parse_override(override)
        return None if found.is_sweep_override() else (found.key_or_group, found.value())
    return None


def best_of(folder: Path) -> dict[str, Any]:
    """Return what a run's summary.json says of its best validation, if it has had one."""
    path = folder / "summary.json"
    return json.loads(path.read_text()).get("best", {}) if path.exists() else {}
