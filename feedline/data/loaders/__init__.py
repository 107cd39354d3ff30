"""The strategies for getting a batch to the device, one to a file.

Each is a generator, `load(dataset, jobs, device, workers)`, that yields one `Batch` per job, in
order, on `device` and safe to use on the current stream. Closing it ends its threads and workers.
A run calls it once: training and validation jobs come through the same stream.
"""

from feedline import HOME

# The template's files are found under this package's name, as their `_target_`s give it.
__path__.insert(0, str(HOME / "data/loaders"))
