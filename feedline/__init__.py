"""Feedline: one training loop, any loader, the same batches."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# Where train.py and conf/ are: beside the package in a clone, and inside it once installed.
HOME = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent
