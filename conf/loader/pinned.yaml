# Workers make float batches; pinned memory and a non-blocking copy.
_target_: feedline.data.loaders.pinned.load
workers: null  # processes per rank; by default, one for each of its cores, up to 16
