"""The one rule by which a failed request is made again, whichever library made it."""

import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from feedline.errors import UserError

T = TypeVar("T")
TRIES = 7  # they take 16 s in all, unless the server asks for more
PATIENCE = 300  # the most seconds of waiting for one request: half of the default stall_timeout
BUSY = 408, 429  # the statuses below 500 that may pass
LASTING = FileNotFoundError, PermissionError, ValueError, ImportError, UserError


def with_retries(request: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """Return `request()`, and repeat it after ever longer waits while its error may pass.

    A download that fails further on than ever before, by its `progress()`, gets all its tries back.
    """
    failures, waited, furthest = 0, 0.0, progress()
    while True:
        try:
            return request()
        except Exception as error:
            if progress() > furthest:
                failures, waited, furthest = 0, 0.0, progress()
            failures += 1
            if (least := least_wait(error)) is None or failures >= TRIES:
                raise
            wait = max(least, 2**failures / 8)
            if (waited := waited + wait) > PATIENCE:
                raise ConnectionError(f"the server asks for a pause of {wait:.0f} s") from error
        time.sleep(wait)


def least_wait(error: BaseException) -> float | None:
    """Return the seconds that the server asks us to wait, or None if the error will not pass."""
    while isinstance(error, OSError) and error.__cause__:  # as a file system has translated it
        error = error.__cause__
    status, headers = reply_in(error)
    if not isinstance(status, int):
        return None if isinstance(error, LASTING) else 0
    if status < 500 and status not in BUSY:
        return None
    asked = (headers or {}).get("retry-after", "")  # seconds, or a date
    if asked.isdecimal():
        return int(asked)
    date = parsedate_tz(asked)
    return mktime_tz(date) - time.time() if date else 0


def reply_in(error: BaseException) -> tuple[Any, Any]:
    """Return the HTTP status and headers that an error carries, or None for either."""
    reply = getattr(error, "response", None) or error  # httpx's, or the error of aiohttp or urllib
    if isinstance(reply, dict):  # boto's
        about = reply.get("ResponseMetadata", {})
        return about.get("HTTPStatusCode"), about.get("HTTPHeaders")
    statuses = (getattr(reply, name, None) for name in ("status", "status_code", "code"))
    return next(filter(None, statuses), None), getattr(reply, "headers", None)
