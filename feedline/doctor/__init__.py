"""feedline doctor: runs someone's own training script, unedited, and says why its GPU is idle.

`__main__` starts the script and ends it, and `guard` keeps it from changing the user's files. In
each of its ranks, `probe` times the steps of the phases that `examination` asks for, and saves the
findings to a file. `report` prints those of the slowest rank.
"""
