"""From the settings to what train.py works on: loaders, a task, a network and an optimiser."""
