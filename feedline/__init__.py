"""Feedline: one training loop, any loader, the same batches."""
