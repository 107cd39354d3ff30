"""How the absence of an optional library is reported. pyproject.toml lists them as extras."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from feedline.errors import MissingLibrary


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
