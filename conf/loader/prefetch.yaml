# pinned, with the next batch copied on a side stream while this one is trained on.
_target_: feedline.data.loaders.prefetch.load
workers: null  # processes per rank; by default, one for each of its cores, up to 16
