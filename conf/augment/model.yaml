# The standard crops, and then a frozen network, on the device. See docs/augmentation.md.
defaults:
  - crop
  - _self_

model:
  _target_: feedline.models.restyle.Restyle  # called with `channels` and any keys that you add here
  weights: null  # a file that holds its state dict
  draws: 8  # random numbers per sample, for forward(images, draws); with 0, it gets only images
  validate: false  # run it on validation batches too, as preprocessing needs
