# @package _global_
# torchvision's second ResNet-50 recipe. docs/recipes.md lists the differences.
defaults:
  - override /data: folder
  - override /loader: gpu_decode
  - override /model: resnet50

epochs: 600  # strong augmentation pays only in a long run
batch_size: 1024  # 8 GPUs of 128
image_size: 176  # a random crop enlarges things, so train on smaller images
val_image_size: 224  # than are scored
label_smoothing: 0.1  # against overconfidence
decay_norms_and_biases: false  # only the other weights decay
ema_decay: 0.999966  # what torchvision's 0.99998 comes to per step, at this batch and length
optim:
  lr: 0.5  # for the larger batch
  weight_decay: 2.0e-5  # a fifth of the first recipe's
schedule:
  warmup_epochs: 5  # then cosine
augment:
  trivial: true  # one random operation for each image
  erase: 0.1  # of the images
  mixup: 0.2  # half of them get this,
  cutmix: 1.0  # and half this
  val_fraction: 0.9655  # 224 of 232
