"""The one kind of error that is shown without a traceback."""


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
