"""train.sbatch, run by bash with stand-ins for SLURM's two commands."""

import os
import signal
from pathlib import Path

import pytest
from running import finish, started, wait_until

SRUN = """#!/bin/sh
printf '%s\\n' "$@" > arguments
while [ ! -e end ]; do sleep 0.01; done
exit "$(cat status)"
"""
SCONTROL = """#!/bin/sh
if [ "$1" = requeue ]; then echo "$2" > requeued; else echo "   PreemptTime=$PREEMPTED"; fi
"""


def job(status, preempted="None"):
    for name, text in ("srun", SRUN), ("scontrol", SCONTROL), ("status", str(status)):
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    env = {
        "PATH": f"{Path.cwd()}:{os.environ['PATH']}",
        "PREEMPTED": preempted,
        "SLURM_JOB_ID": "7",
    }
    return started("data.root=my photos", launcher=["bash"], script="train.sbatch", env=env)


@pytest.mark.parametrize(
    ("status", "preempted", "requeued"),
    [(0, "None", False), (1, "None", False), (1, "2030-01-01", True), (0, "2030-01-01", False)],
)
def test_only_an_unfinished_preempted_job_is_requeued(status, preempted, requeued):
    Path("end").touch()
    with job(status, preempted) as running:
        finish(running, status)
    assert Path("requeued").exists() == requeued
    assert Path("arguments").read_text().endswith("run_dir=runs/slurm-7\ndata.root=my photos\n")


def test_near_the_time_limit_it_requeues_and_outlasts_the_ranks():
    with job(3) as running:
        wait_until(Path("arguments").exists)
        running.send_signal(signal.SIGUSR1)
        wait_until(Path("requeued").exists)
        running.terminate()
        Path("end").touch()
        finish(running, 3)
    assert Path("requeued").read_text() == "7\n"
