# @package _global_
# A class for each pixel: experiment=segmentation data.root=PATH. See docs/segmentation.md.
# For the demo data on a CPU, add: image_size=96 epochs=8
defaults:
  - override /data: masks
  - override /loader: auto
  - override /model: segmenter
  - override /optim: adamw
  - override /task: segmentation
  - override /augment: masks

epochs: 80  # some thousands of steps, on a few hundred images
validate_every: 500  # steps. An epoch is often so short that its checkpoint would take longer
batch_size: 8  # large images fill a GPU soon, and a small data set needs the steps
decay_norms_and_biases: false  # only the other weights decay
scratch_lr: 3.0e-3  # what optim.lr=auto gives random weights
optim:
  lr: auto  # for pretrained weights, in proportion to their size
