"""The `feedline` command, and `python -m feedline`: train.py from any folder, or the doctor."""

import os
import runpy
import sys
from importlib.metadata import version

from feedline import HOME


def main() -> None:
    if sys.argv[1:2] == ["doctor"]:
        del sys.argv[1]
        runpy.run_module("feedline.doctor", run_name="__main__")
        return
    if sys.argv[1:] == ["--version"]:  # or Hydra would give its own
        print(f"Feedline {version('feedline')}")
        return
    os.environ["FEEDLINE_PROGRAM"] = "feedline"  # for the run's command.txt
    sys.path.append(os.getcwd())  # so that a _target_ may name a file of the user's
    runpy.run_path(str(HOME / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
