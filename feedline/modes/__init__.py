"""What train.py does when `mode` is not train."""
