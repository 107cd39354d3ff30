"""The keys that decide an image file's levels. rgb.py applies them."""

from collections.abc import Sequence
from typing import NamedTuple

WHITE = 255, 255, 255


class Options(NamedTuple):
    """The `data` keys that decide what an image file's pixels are."""

    max_side: int | None = None  # larger images are shrunk to this
    background: Sequence[int] | None = None  # shows through transparency. None drops the alpha
    max_value: float | None = None  # becomes white, in files of more than 8 bits
