"""Runs a training script for a short time, unedited, and says how much its loading costs."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from feedline.doctor import report

GRACE = 10  # seconds for the other ranks to finish, once one has
WARNING = (
    "feedline doctor runs your script. Whatever it does at its start, such as creating folders or "
    "logs, or saving after its first real steps, still happens."
)


def main() -> None:
    parser = argparse.ArgumentParser("feedline doctor", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    parser.add_argument("--seconds", type=float, default=10, help="to time the script as it is")
    parser.add_argument("--timeout", type=float, default=600, help="seconds, for everything")
    parser.add_argument("script", help="a Python file; or torchrun, followed by its arguments")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.script != "torchrun" and not os.path.isfile(options.script):
        sys.exit(f"Error: {options.script} is not a file. Begin with the script, or with torchrun.")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        sys.exit(f"Error: --json={options.json} must name a file in a folder that exists.")
    start = ["-m", "torch.distributed.run"] if options.script == "torchrun" else [options.script]

    # Under torchrun there is a doctor for each rank, and the first one reports.
    first, run = os.environ.get("LOCAL_RANK", "0") == "0", os.environ.get("TORCHELASTIC_RUN_ID")
    shared = f"feedline-doctor-{os.getppid()}-{psutil.Process().parent().create_time()}"  # type: ignore[union-attr]
    folder = Path(tempfile.gettempdir(), shared) if run else Path(tempfile.mkdtemp())
    folder.mkdir(0o700, exist_ok=True)
    if first:
        print(WARNING, flush=True)
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        status = supervise([sys.executable, *start, *options.arguments], folder, options)
        ranks = notes_in(folder)
        if not first and not (status and folder.exists()):
            return  # its script did not fail, or only because the first doctor had finished
    finally:
        if first:
            time.sleep(1 if run else 0)  # for the other doctors to end their scripts
            shutil.rmtree(folder, ignore_errors=True)
    if fault := report.fault(ranks, status, options.timeout):
        sys.exit(f"Error: {fault}")
    print(report.format_findings(found := report.findings(ranks)))
    if options.json:
        options.json.write_text(json.dumps(found, indent=2))


def supervise(command: list[str], folder: Path, options: argparse.Namespace) -> int | None:
    """Its status, if it ends by itself. Otherwise it is killed, so that it cannot save."""
    paths = str(Path(__file__).with_name("inject")), os.environ.get("PYTHONPATH")
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "FEEDLINE_DOCTOR": json.dumps({"folder": str(folder), "seconds": options.seconds}),
    }
    script = psutil.Popen(
        command, env=os.environ | env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    family: set[psutil.Process] = {script}
    deadline = time.monotonic() + options.timeout
    try:
        while (status := script.poll()) is None and time.monotonic() < deadline:
            with suppress(psutil.Error):
                family.update(script.children(recursive=True))
            done = [rank["done"] for rank in notes_in(folder) if rank["steps"] or rank["done"]]
            if any(done):
                deadline = min(deadline, time.monotonic() + GRACE * (not all(done)))
            time.sleep(0.2)
        return status
    finally:
        with suppress(psutil.Error):
            family.update(script.children(recursive=True))
        for number in signal.SIGSTOP, signal.SIGKILL:  # none may see another die, and then save
            for member in family:
                with suppress(psutil.Error):
                    member.send_signal(number)
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
        psutil.wait_procs(family, timeout=3)  # a large process takes a moment to die


def notes_in(folder: Path) -> list[dict[str, Any]]:
    notes = []
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError):
            notes.append(json.loads(path.read_text()))
    return notes


if __name__ == "__main__":
    main()
