"""feedline doctor: runs someone's own training script, unedited, and says why its GPU is idle.

`__main__` starts the script and ends it, and `guard` keeps it from changing the user's files. In
each of its processes, `probe` writes measurements to a file, which `report` explains.
"""
