# Decodes once, into host memory; what does not fit is decoded each time.
_target_: feedline.data.loaders.cached.load
workers: null  # cores per rank for the files that need them; by default all, up to 16
streams: 6  # batches made at once, a thread each; never more than workers
on_gpu: false  # true is resident; auto is that only if the images fit in half of what the model leaves
budget_gb: null  # per machine; by default, a safe share of what is free
fill_first: false  # decode all the training images before the first step, not during the first epoch
