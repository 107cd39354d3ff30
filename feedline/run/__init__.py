"""The run folder: what train.py and the other modes keep there, and when a run may continue."""

from feedline.run.folder import RunFolder
from feedline.run.history import History
from feedline.run.test_split import score_test_split

__all__ = ["History", "RunFolder", "score_test_split"]
