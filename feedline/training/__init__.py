"""What a training step works on: the model, the optimiser, the task and the CUDA graph."""
