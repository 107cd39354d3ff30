# For segmentation: mild random crops, and all of each validation image, so that no pixel is missed.
train:
  _target_: feedline.data.images.crops.RandomResizedCrop
  scale: [0.35, 1.0]  # the crop's share of the image's area
  ratio: [0.75, 1.3333333333333333]  # its width over its height
  flip: 0.5  # the chance that it is mirrored
val:
  _target_: feedline.data.images.crops.Fit
