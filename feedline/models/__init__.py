"""Models. Each is a callable that takes `channels` and `outputs`, and returns a module."""

from feedline import HOME

# The template's files are found under this package's name, as their `_target_`s give it.
__path__.insert(0, str(HOME / "models"))
