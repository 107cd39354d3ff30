# collate_fn creates the batch on the device, in the rank's own process.
_target_: feedline.data.loaders.device_collate.load
workers: null  # fetching processes per rank; by default, one for each of its cores, up to 16
