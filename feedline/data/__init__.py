"""From files to batches on the device: plan -> source -> loader."""
