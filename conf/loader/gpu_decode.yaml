# The CPU only reads bytes; nvJPEG decodes, and the fused kernel follows.
_target_: feedline.data.loaders.gpu_decode.load
workers: null  # cores per rank for the files that need them; by default all, up to 16
streams: 6  # batches made at once, a thread each; never more than workers
