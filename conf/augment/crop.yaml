# The standard ImageNet crops.
train:
  _target_: feedline.data.images.crops.RandomResizedCrop
  scale: ['${augment.min_area}', 1.0]  # the crop's share of the image's area
  ratio: null  # its width over its height, as [low, high]; by default, 3/4 to 4/3 of image_size's
  flip: 0.5  # the chance that it is mirrored
val:
  _target_: feedline.data.images.crops.CentreCrop
  fraction: ${augment.val_fraction}  # the crop's share of the shorter side
