# Workers make float batches; a blocking copy from pageable memory. The baseline.
_target_: feedline.data.loaders.naive.load
workers: null  # processes per rank; by default, one for each of its cores, up to 16
