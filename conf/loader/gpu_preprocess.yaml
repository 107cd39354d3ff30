# Workers only decode; one fused kernel crops, resizes, flips and normalises.
_target_: feedline.data.loaders.gpu_preprocess.load
workers: null  # processes per rank; by default, one for each of its cores, up to 16
