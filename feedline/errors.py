"""The one kind of error that is shown without a traceback."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the command or the data. The message names the cause and the fix."""


class Diverged(UserError):
    """Every rank raises this at the same step, so a sweep can go on to its next job."""


class MissingLibrary(UserError):
    """Code that forgives a bad file must let this through, since the file may well be sound."""


def message_of(error: Exception) -> str:
    """An error's own words, without the worker's traceback that a DataLoader puts before them."""
    kind = type(error).__name__
    words = str(error).rpartition(f"{kind}: ")[2].strip()
    return words if isinstance(error, UserError) else f"{kind}: {words}"


@contextmanager
def needs(libraries: str, purpose: str) -> Iterator[None]:
    """Goes around the imports of `libraries`, which are pip's names with spaces between them."""
    try:
        yield
    except ImportError as error:
        # After `make train`, a bare `pip` would belong to another environment.
        raise MissingLibrary(
            f"{purpose} needs a library that is not installed ({error}).\n"
            f"Run: {shlex.quote(sys.executable)} -m pip install {libraries}"
        ) from error
