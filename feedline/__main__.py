"""The `feedline` command, and `python -m feedline`: train.py, from any folder."""

import os
import runpy
import sys

from feedline import HOME


def main() -> None:
    sys.path.append(os.getcwd())  # so that a _target_ may name a file of the user's
    runpy.run_path(str(HOME / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
