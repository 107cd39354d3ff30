# The standard ImageNet crops.
train:
  _target_: feedline.data.crops.RandomResizedCrop
  scale: [0.08, 1.0]  # the crop's share of the image's area
  ratio: [0.75, 1.3333333333333333]  # its width over its height
  flip: 0.5  # the chance that it is mirrored
val:
  _target_: feedline.data.crops.CentreCrop
  fraction: 0.875  # the crop's share of the shorter side: 224 of 256
mean: null  # per channel, on a scale of 0 to 1; by default ImageNet's, or none for float images
std: null  # likewise: a pixel becomes (pixel - mean) / std
model: null  # a frozen network that follows the crop: see model.yaml
