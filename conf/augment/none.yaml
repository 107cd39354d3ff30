# No randomness: the centre of each image, resized to image_size if that is set.
train:
  _target_: feedline.data.images.crops.CentreCrop
  fraction: 1.0  # the crop's share of the shorter side
val: ${.train}  # the same
