"""Experiments on feeding a GPU."""
