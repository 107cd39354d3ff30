"""What train.py does when `mode` is not train. Each file here is a mode, and has `run`."""
