# SimCLR's views for images as small as CIFAR-10's, as in experiment=simclr.
defaults:
  - simclr
  - _self_

views: 4  # each has three partners, which teaches more than two pairs would
min_area: 0.2  # less would leave too few pixels
jitter: [0.4, 0.4, 0.4, 0.1]  # half of the strength for photos, as in the paper
blur: 0.0  # the paper has none on such images
