# @package _global_
# ResNet-9 on CIFAR-10, as image files in class folders: experiment=cifar10 data.root=PATH
defaults:
  - override /augment: flip
  - override /data: folder
  - override /loader: resident
  - override /model: resnet9
  - override /optim: nesterov

epochs: 30  # 20 only just reach 90 %
batch_size: 512  # small images need a large batch to fill a GPU
image_size: 32  # their own size
label_smoothing: 0.1  # against overconfidence
decay_norms_and_biases: false  # only the other weights decay
log_every: 500  # each epoch's end is logged too
optim:
  lr: 0.4  # for that batch
  weight_decay: 5.0e-4  # the usual one for CIFAR
schedule:
  warmup_epochs: 3  # then cosine
augment:
  pad: 4  # shift by up to 4 pixels
  erase: 0.5  # of the images
