"""The run folder: checkpoints, resuming, and all that a run logs."""
