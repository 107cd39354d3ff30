"""Puts what pydantic found wrong with a key into one sentence."""

import re
from typing import Any


def describe_fault(faults: list[Any], value: Any, path: tuple[str, ...]) -> str:
    """The first wrong key, its value, and what is allowed. A choice of types has a fault each."""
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
