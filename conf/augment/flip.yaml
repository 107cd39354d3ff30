# For small images: the whole image, mirrored at random. It goes well with augment.pad.
train:
  _target_: feedline.data.images.crops.CentreCrop
  fraction: 1.0  # the crop's share of the shorter side
  flip: 0.5  # the chance that it is mirrored
val:
  _target_: feedline.data.images.crops.CentreCrop
  fraction: 1.0  # likewise
