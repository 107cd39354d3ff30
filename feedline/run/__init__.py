"""The run folder: resuming, metrics, progress and the summary."""
