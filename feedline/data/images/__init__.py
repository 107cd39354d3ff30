"""From a file's bytes to a cropped, normalised image, on the CPU and on the GPU."""
