# For images that must not be cropped: all of each one, between black borders.
train:
  _target_: feedline.data.images.crops.Fit
  flip: 0.0  # the chance that it is mirrored
val:
  _target_: feedline.data.images.crops.Fit
