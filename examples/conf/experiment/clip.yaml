# @package _global_
# examples/clip.py, sized for its demo. For photos, add: model=resnet50 image_size=224 augment=window
defaults:
  - override /augment: none  # a crop or a flip may falsify a caption
  - override /data: shards
  - override /optim: adamw
  - override /task: null

task:
  _target_: examples.clip.Clip
  embedding: 64  # the size of the model's output, and of a word's vector
  vocabulary: 16384  # the vectors that words are hashed to
data:
  _target_: examples.clip.splits
  root: datasets/captioned_shapes  # drawn on first use. Give the folder or the URL of your own shards
  fields: [txt]  # KEY.txt is the caption
  image_size: 32  # the default for image_size
monitor: recall_at_1  # it picks best.pt
monitor_mode: max  # higher is better
epochs: 8  # enough for the demo
