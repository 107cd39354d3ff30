# @package _global_
# A class for each pixel: experiment=segmentation data.root=PATH. See docs/fields.md.
# For the demo data on a CPU, add: image_size=96 epochs=8
defaults:
  - override /data: masks
  - override /loader: auto
  - override /model: lraspp
  - override /optim: adamw
  - override /task: segmentation
  - override /augment: masks

epochs: 30  # from random weights, unless you add model.pretrained=true
batch_size: 16  # large images fill a GPU soon
decay_norms_and_biases: false  # only the other weights decay
optim:
  lr: 3.0e-3  # for random weights
