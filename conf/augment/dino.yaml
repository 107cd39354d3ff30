# DINO's two large views and eight small ones (Caron et al., 2021).
defaults:
  - crop
  - _self_

views:  # the keys in which each differs from those below
  - {scale: [0.4, 1.0], blur: 1.0}
  - {scale: [0.4, 1.0], blur: 0.1, solarize: 0.2}
  - {count: 8, image_size: 96, scale: [0.05, 0.4], blur: 0.5}
interpolation: bicubic  # for the crops
jitter: [0.4, 0.4, 0.2, 0.1]  # brightness, contrast, saturation and hue
jitter_chance: 0.8  # of the views
gray: 0.2  # of them
