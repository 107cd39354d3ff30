"""feedline doctor: runs someone's own training script, unedited, and says why its GPU is idle.

`__main__` starts the script and ends it. In each of the script's processes, `probe` takes the
measurements, and leaves them in a file. `report` and `advice` turn those into words.
"""
