# @package _global_
# examples/fixmatch.py. With a labelled set and a folder of other images, add:
# data.root=LABELLED task.unlabelled=FOLDER sampler=null
defaults:
  - override /augment: flip
  - override /optim: adamw
  - override /task: null

task:
  _target_: examples.fixmatch.FixMatch
  unlabelled: ${data.root}/train  # images whose labels, if they have any, are not read
  batch_size: 48  # of those, for all ranks together
  threshold: 0.95  # the confidence from which an answer counts as a label
  weight: 1.0  # of the loss on those
  seed: ${seed}  # of their order and their crops
sampler:
  _target_: examples.fixmatch.FewLabels
  per_class: 10  # labelled images
  length: 1600  # of an epoch
batch_size: 16  # labelled images in a step
epochs: 2  # enough for the demo data
optim:
  lr: 3.0e-3  # for a small model
augment:
  pad: 4  # shift each labelled image by up to this many pixels
