# Mild crops for fine-tuning, since ImageNet's often miss the subject. Each is nearly as large as
# the validation crop, and lies anywhere in the image.
defaults:
  - crop
  - _self_

train:
  _target_: feedline.data.images.crops.RandomWindow
min_area: 0.8  # of the largest box that has image_size's shape
val_fraction: 1.0  # the whole shorter side, since those crops hardly enlarge it
