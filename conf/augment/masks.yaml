# For segmentation: mild random crops, and all of each validation image, so that no pixel is missed.
train:
  _target_: feedline.data.images.crops.RandomResizedCrop
  scale: [0.35, 1.0]  # the crop's share of the image's area
  ratio: null  # its width over its height, as [low, high]; by default, 3/4 to 4/3 of image_size's
  flip: 0.5  # the chance that it is mirrored
val:
  _target_: feedline.data.images.crops.Fit
