"""CUDA graphs: of the model's two passes by default, and of the whole step on request."""
