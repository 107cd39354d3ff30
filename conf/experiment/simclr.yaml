# @package _global_
# Learning without labels, on small images: experiment=simclr data.root=PATH
# For photos, add: model=resnet50 image_size=224 augment.blur=0.5
defaults:
  - override /augment: simclr
  - override /loader: auto
  - override /model: resnet9
  - override /optim: adamw
  - override /task: simclr

epochs: 200  # it goes on improving for much longer
batch_size: 512  # the other samples of a batch are the negatives
image_size: 32  # CIFAR-10's
decay_norms_and_biases: false  # only the other weights decay
validate_every: 2000  # steps. Comparing every pair of embeddings takes seconds
optim:
  lr: 2.0e-3  # for that batch
schedule:
  warmup_epochs: 2  # then cosine
augment:
  min_area: 0.2  # less would leave too few pixels
  jitter: [0.4, 0.4, 0.4, 0.1]  # half of the strength for photos, as in the paper
  blur: 0.0  # likewise
