# @package _global_
# Learning without labels, on small images: experiment=simclr data.root=PATH
# For the demo data on a CPU, add: model=small epochs=3
# For photos, add: model=resnet50 image_size=224 augment=simclr
# For a transformer or pretrained weights, add: optim=adamw
defaults:
  - override /augment: simclr_small
  - override /loader: auto
  - override /model: resnet9
  - override /optim: muon_long
  - override /task: simclr

epochs: 320  # it goes on improving for much longer
batch_size: 512  # the other samples of a batch are the negatives
image_size: 24  # about the size of the crops in CIFAR-10's 32 px
val_image_size: ${scaled:${image_size},1.33}  # a whole image then has the crops' scale
validate_every: 5000  # steps. Comparing every pair of embeddings takes seconds
schedule:
  warmup_epochs: 1  # then it falls
  decay: linear  # to zero
task:
  temperature: 0.12  # for that many negatives
  decorrelation: 2.0  # the nearest neighbours are then more often of one class
augment:
  val_fraction: 1.0  # the whole image
