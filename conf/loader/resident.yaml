# Decodes once, into GPU memory; what does not fit is decoded each time.
_target_: feedline.data.loaders.cached.load
workers: null  # cores per rank for the files that need them; by default all, up to 16
streams: 6  # batches made at once, a thread each; never more than workers
on_gpu: true  # the one difference between cached and resident
budget_gb: null  # per GPU; by default, a safe share of what is free
fill_first: false  # decode all the training images before the first step; with no budget_gb, the fifth
