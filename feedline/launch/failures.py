"""How a run that fails, or is stopped, tells the user."""

import signal
import traceback

import torch

from feedline.errors import UserError, message_of
from feedline.launch.signals import Stopped


def describe(error: Exception, heading: str = "") -> str:
    """A few lines for a user's mistake; a traceback for anything else."""
    if isinstance(error, UserError):
        return f"Error: {message_of(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"Error: {error}\nLower batch_size, or keep it and raise accumulate."
    return heading + "".join(traceback.format_exception(error)).strip()


def stop_status(stop: BaseException) -> int:
    return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
