# The standard ImageNet crops.
train:
  _target_: feedline.data.images.crops.RandomResizedCrop
  scale: ['${augment.min_area}', 1.0]  # the crop's share of the image's area
  ratio: [0.75, 1.3333333333333333]  # its width over its height
  flip: 0.5  # the chance that it is mirrored
val:
  _target_: feedline.data.images.crops.CentreCrop
  fraction: ${augment.val_fraction}  # the crop's share of the shorter side
