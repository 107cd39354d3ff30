"""Layers that Feedline puts into models. A CUDA graph may replay them, as it may PyTorch's own."""
