"""Augmentation of whole batches, on the device. It follows the loader, so it is written once."""
