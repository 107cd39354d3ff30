# @package _global_
# CIFAR-10 in seconds, as image files in class folders: experiment=cifar10_fast data.root=PATH
defaults:
  - override /augment: flip
  - override /data: folder
  - override /loader: resident
  - override /model: speednet
  - override /optim: muon

epochs: 10  # 250 steps
batch_size: 2000  # Muon makes good use of large batches
image_size: 32  # their own size
label_smoothing: 0.2  # against overconfidence
head_lr_scale: 12.6  # the head's outputs are scaled down, so it needs a larger rate
validate_every: 1000000  # only at the end
loader:
  budget_gb: 0.5  # decoded, CIFAR-10 takes 0.2
  fill_first: true  # decode every image before the first step
schedule:
  warmup_epochs: 0  # Muon needs none
  decay: linear  # to zero
