"""How the absence of an optional library is reported. pyproject.toml lists them as extras."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from feedline.errors import UserError


class MissingLibrary(UserError):
    """Code that forgives a bad file must let this through, since the file may well be sound."""

    def __repr__(self) -> str:
        """Hydra shows this form when the import of a `_target_` fails."""
        return str(self)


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
