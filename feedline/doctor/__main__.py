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
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from feedline.doctor import report
from feedline.doctor.guard import Guard
from feedline.errors import UserError

GRACE = 10  # seconds for the other ranks to finish, once one has
NOTICE = "feedline doctor discards the files that your script writes, but cannot stop its uploads."
STOP_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT
received: list[int] = []  # they are only noted, so that none can cut the cleaning up short


def main() -> None:
    parser = argparse.ArgumentParser("feedline doctor", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    parser.add_argument("--seconds", type=float, default=10, help="to time the script as it is")
    parser.add_argument("--timeout", type=float, default=600, help="seconds, for everything")
    parser.add_argument("--unprotected", action="store_true", help="let the script change files")
    parser.add_argument("script", help="a Python file; or torchrun, followed by its arguments")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not (options.seconds > 0 and options.timeout > 0):
        sys.exit("Error: --seconds and --timeout must be above 0.")
    if options.script != "torchrun" and not os.path.isfile(options.script):
        sys.exit(f"Error: {options.script} is not a file. Begin with the script, or with torchrun.")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        sys.exit(f"Error: --json={options.json} must name a file in a folder that exists.")
    earlier = options.json.read_bytes() if options.json and options.json.is_file() else b""
    if earlier and b'"of_ceiling"' not in earlier:
        sys.exit(f"Error: --json={options.json} exists, and is not the doctor's. Choose another.")

    # Under torchrun there is a doctor for each rank, and the first one reports.
    first, run = os.environ.get("LOCAL_RANK", "0") == "0", os.environ.get("TORCHELASTIC_RUN_ID")
    shared = f"feedline-doctor-{os.getppid()}-{psutil.Process().parent().create_time()}"  # type: ignore[union-attr]
    folder = Path(tempfile.gettempdir(), shared) if run else Path(tempfile.mkdtemp())
    folder.mkdir(0o700, exist_ok=True)
    guard = Guard(folder)
    if first and not options.unprotected:
        print(NOTICE, flush=True)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        status = supervise(start_script(options, guard), folder, options.timeout)
        if received:
            sys.exit(128 + received[0])
        ranks = notes_in(folder)
        if not first and not (status and guard.made.exists()):
            return  # its script did not fail, or only because the first doctor had finished
    except UserError as error:
        sys.exit(f"Error: {error}")
    finally:
        if first:
            time.sleep(1 if run else 0)  # for the other doctors to end their scripts
            guard.clean_up()
            shutil.rmtree(folder, ignore_errors=True)
    if failure := report.failure(ranks, status, options.timeout):
        sys.exit(f"Error: {failure}")
    print(report.format_findings(found := report.findings(ranks)))
    if options.json:
        options.json.write_text(json.dumps(found, indent=2))


def start_script(options: argparse.Namespace, guard: Guard) -> psutil.Popen:
    """Start the script in a session of its own, with inject/ on its path."""
    script = ["-m", "torch.distributed.run"] if options.script == "torchrun" else [options.script]
    command = [sys.executable, *script, *options.arguments]
    paths = str(Path(__file__).with_name("inject")), os.environ.get("PYTHONPATH")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "FEEDLINE_DOCTOR": json.dumps({"folder": str(guard.folder), "seconds": options.seconds}),
    }
    popen = partial(
        psutil.Popen, command, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    return popen() if options.unprotected else guard.start(popen)


def supervise(script: psutil.Popen, folder: Path, timeout: float) -> int | None:
    """Wait until the script is measured, and kill it, so that no exit handler runs.

    Return its status if it ends by itself first.
    """
    family: set[psutil.Process] = {script}
    deadline = time.monotonic() + timeout
    try:
        while (status := script.poll()) is None and time.monotonic() < deadline and not received:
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
        for number in signal.SIGSTOP, signal.SIGKILL:  # so that none can react to another's death
            for member in family:
                with suppress(psutil.Error):
                    member.send_signal(number)
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
        psutil.wait_procs(family, timeout=3)  # a large process takes a moment to die


def notes_in(folder: Path) -> list[dict[str, Any]]:
    """Return the notes that each of the script's processes has saved so far."""
    notes = []
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError):
            notes.append(json.loads(path.read_text()))
    return notes


if __name__ == "__main__":
    main()
