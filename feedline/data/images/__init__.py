"""From a file's bytes to a cropped, normalised image, on the CPU and on the GPU."""

MAX_PIXELS = 80_000_000  # a larger image is refused
