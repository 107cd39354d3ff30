# Workers send lists of samples; a collate_fn in the rank creates the batch on the device.
_target_: feedline.data.loaders.device_collate.load
workers: null  # fetching processes per rank; by default, one for each of its cores, up to 16
