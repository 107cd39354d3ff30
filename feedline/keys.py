"""The types of settings, and their check. Each source, loader and model declares its own keys."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from feedline.errors import UserError

Count = Annotated[int, Field(ge=1, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
ShareBelow1 = Annotated[float, Field(ge=0, lt=1)]
Holdout = Annotated[float, Field(gt=0, lt=1)]
Fraction = Annotated[float, Field(ge=0.01, le=1)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Positive = Annotated[float, Field(ge=1e-12, le=1e12)]
Width = Annotated[int, Field(ge=1, le=4096)]
Side = Annotated[int, Field(ge=1, le=8192)]
Size = Side | Annotated[list[Side], Field(min_length=2, max_length=2)]
Colour = Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(min_length=3, max_length=3)]
Text = Annotated[str, Field(min_length=1)]
Targets = Literal["auto", "classes", "multilabel", "regression"]

Target = TypeVar("Target", bound=Callable[..., Any])
CHECKED: set[Callable[..., Any]] = set()  # the targets that `checked` has marked
adapter_for = cache(TypeAdapter)


class Keys(BaseModel):
    """A section of the configuration. It may hold further keys, for code of your own to read."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, defer_build=True)


class Node(Keys):
    """A section that names the code to call."""

    target: Text = Field(alias="_target_")


def checked(target: Target) -> Target:
    """Mark a `_target_` whose keys are to be checked against its type annotations."""
    CHECKED.add(target)
    return target


def check_arguments(target: Callable[..., Any], keys: dict[str, Any], section: str) -> None:
    """Check the keys of `section` against the target's annotations, if it is marked `checked`."""
    if target in CHECKED:
        for name, parameter in inspect.signature(target).parameters.items():
            if name in keys:
                check(parameter.annotation, keys[name], section, name)


def check(kind: Any, value: Any, *path: str) -> None:
    """Refuse a value that is not of `kind`, a type or a `Keys`. `path` is the parts of its key."""
    try:
        adapter_for(kind).validate_python(value, strict=True)
    except ValidationError as error:
        raise UserError(describe_fault(error.errors(), value, path)) from None


def describe_fault(faults: list[Any], value: Any, path: tuple[str, ...]) -> str:
    """Return a sentence with the first wrong key, its value, and what is allowed.

    `faults` are pydantic's, which has one for each type of a union.
    """
    where: tuple[str, ...] = ()
    for name in faults[0]["loc"]:
        if not isinstance(value, dict) or name not in value:
            break
        where, value = (*where, name), value[name]
    if faults[0]["type"] == "missing":
        return f"{'.'.join((*path, *faults[0]['loc']))} is missing from the configuration."
    needs = (f["msg"].partition(" should ")[2] for f in faults if f["loc"][: len(where)] == where)
    allowed = dict.fromkeys(re.split(" or instance of | after ", need)[0] for need in needs)
    in_list = any(isinstance(part, int) for part in faults[-1]["loc"][-1:])
    subject = "its items" if in_list else "it"
    return f"{'.'.join((*path, *where))}={value}: {subject} must {', or '.join(allowed)}."
