"""The errors that are shown without a traceback."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the command or the data. The message names the cause and the fix."""


class Diverged(UserError):
    """The loss or the weights are NaN. All ranks raise it at one step, so a sweep can go on."""


class MissingLibrary(UserError):
    """An extra is not installed. Code that forgives a bad file must let this through."""


def message_of(error: Exception) -> str:
    """Return an error's own words, without the traceback that a DataLoader puts before them."""
    kind = type(error).__name__
    words = str(error).rpartition(f"{kind}: ")[2].strip()
    return words if isinstance(error, UserError) else f"{kind}: {words}"


@contextmanager
def needs(libraries: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into the pip command that installs `libraries`."""
    try:
        yield
    except ImportError as error:
        # After `make train`, a bare `pip` would belong to another environment.
        raise MissingLibrary(
            f"{purpose} needs a library that is not installed ({error}).\n"
            f"Run: {shlex.quote(sys.executable)} -m pip install {libraries}"
        ) from error
