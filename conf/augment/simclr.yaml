# SimCLR's two views (Chen et al., 2020).
defaults:
  - crop
  - _self_

views: 2  # each has the settings below, and draws of its own
interpolation: bicubic  # for the crops
jitter: [0.8, 0.8, 0.8, 0.2]  # brightness, contrast, saturation and hue
jitter_chance: 0.8  # of the views
gray: 0.2  # of them
blur: 0.5  # of them
