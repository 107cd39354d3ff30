# No randomness: the centre of each image, resized to image_size if that is set.
train:
  _target_: feedline.data.crops.CentreCrop
  fraction: 1.0  # the crop's share of the shorter side
val: ${.train}  # the same
mean: null  # per channel, on a scale of 0 to 1; by default ImageNet's, or none for float images
std: null  # likewise: a pixel becomes (pixel - mean) / std
model: null  # a frozen network that follows the crop: see model.yaml
