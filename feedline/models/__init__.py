"""Models. Each is a callable that takes `channels` and `outputs`, and returns a module."""
