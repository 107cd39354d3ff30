# @package _global_
# examples/triplets.py
defaults:
  - override /optim: adamw
  - override /task: null

task:
  _target_: examples.triplets.Triplets
  embedding: 64  # the size of the model's output
  margin: 0.2  # by which a negative's squared distance should pass a positive's
sampler:
  _target_: examples.triplets.PKSampler
  batch_size: ${batch_size}  # it holds P times K images
  k: 4  # images of each class. Each rank needs two classes or more
batch_size: 24  # all six classes of the demo data
monitor: recall_at_1  # it picks best.pt
monitor_mode: max  # higher is better
epochs: 5  # enough for the demo data
augment:
  min_area: 0.5  # milder crops than a classifier's
