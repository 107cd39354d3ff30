# For segmenting large images: windows of image_size, at each image's own scale.
train:
  _target_: feedline.data.tiles.OwnScale
  zoom: [1.0, 1.0]  # each window is enlarged by a random factor from this range, such as [0.5,2]
  flip: 0.5  # the chance that it is mirrored
  random: true  # it lies anywhere in the image
val:  # Validation sees the centre. The test, mode=eval and mode=predict see all, in such tiles
  _target_: feedline.data.tiles.OwnScale
