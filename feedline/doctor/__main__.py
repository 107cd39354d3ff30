"""Runs a training script for a short time, unedited, and says how much its loading costs."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from feedline.doctor import report
from feedline.doctor.guard import Guard
from feedline.errors import UserError

NOTICE = "feedline doctor discards the files that your script writes, but cannot stop its uploads."
STOP_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT
received: list[int] = []  # they are only noted, so that none can cut the cleaning up short


def main() -> None:
    try:
        diagnose(checked_options())
    except UserError as error:
        sys.exit(f"Error: {error}")


def checked_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("feedline doctor", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    parser.add_argument("--seconds", type=float, default=10, help="to time the script as it is")
    parser.add_argument("--timeout", type=float, default=600, help="seconds, for everything")
    parser.add_argument("--unprotected", action="store_true", help="let the script change files")
    parser.add_argument("script", help="a Python file; or torchrun, followed by its arguments")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("Let the doctor start the ranks: feedline doctor torchrun ... SCRIPT")
    if not (options.seconds > 0 and options.timeout > 0):
        raise UserError("--seconds and --timeout must be above 0.")
    if options.script != "torchrun" and not os.path.isfile(options.script):
        raise UserError(f"{options.script} is not a file. Begin with the script, or with torchrun.")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise UserError(f"--json={options.json} must name a file in a folder that exists.")
    earlier = options.json.read_bytes() if options.json and options.json.is_file() else b""
    if earlier and b'"of_ceiling"' not in earlier:
        raise UserError(f"--json={options.json} exists, and is not the doctor's. Choose another.")
    return options


def diagnose(options: argparse.Namespace) -> None:
    """Run the script until it is measured, remove what it has made, and print the report."""
    if not options.unprotected:
        print(NOTICE, flush=True)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        guard = Guard(Path(folder))
        try:
            status = supervise(start_script(options, guard), guard.folder, options.timeout)
        finally:
            guard.clean_up()
        ranks = report.saved_in(guard.folder)
    if received:
        sys.exit(128 + received[0])
    report.check_timed(ranks, status, options.timeout)
    report.print_summary(found := report.summarise(ranks))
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
            if (ranks := report.saved_in(folder)) and all(rank.done for rank in ranks):
                break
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


if __name__ == "__main__":
    main()
