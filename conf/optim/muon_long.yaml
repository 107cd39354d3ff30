# Muon for tens of thousands of steps, as in experiment=simclr.
defaults:
  - muon
  - _self_

lr: 0.025  # each step turns a layer's filters by about this share
momentum: 0.85  # theirs
sgd_scale: 10  # the rate of all other weights, as a multiple of lr
weight_decay: 1.0e-3  # at each step those shrink by this share, times lr
