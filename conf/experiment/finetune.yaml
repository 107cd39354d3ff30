# @package _global_
# Pretrained weights, tuned on some hundreds or thousands of your own photos.
defaults:
  - override /augment: window
  - override /data: folder
  - override /loader: cached
  - override /model: vit_small
  - override /optim: adamw

epochs: 25  # a few hundred images give only some ten steps in each
batch_size: 32  # so that a small data set still gives many steps
label_smoothing: 0.1  # against overconfidence
head_lr_scale: 3  # the head has everything to learn
layer_decay: auto  # as suits the model
decay_norms_and_biases: false  # only the other weights decay
data:
  max_side: auto  # a phone's photo has fifty times the pixels that the crops need
model:
  pretrained: true  # with the weights' own preprocessing
optim:
  lr: auto  # in proportion to the size of the pretrained weights
schedule:
  warmup_epochs: 1  # while the new head settles
augment:
  erase: 0.5  # of the images, so that a few hundred are not learned by heart
