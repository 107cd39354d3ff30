# @package _global_
# A small network learns from a large, frozen one: experiment=distill data.root=PATH
defaults:
  - override /data: folder
  - override /model: resnet18
  - override /optim: adamw
  - override /task: distill

epochs: 30  # the student starts at random, unless you add model.pretrained=true
batch_size: 32  # so that a small data set still gives many steps
decay_norms_and_biases: false  # only the other weights decay
