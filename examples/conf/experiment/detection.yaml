# @package _global_
# examples/detection.py, sized for its demo. For photos, add: model.pretrained=true image_size=512
defaults:
  - override /augment: masks  # mild random crops, and all of each validation image
  - override /data: null
  - override /model: null
  - override /optim: adamw
  - override /task: null

task:
  _target_: examples.detection.Detection
data:
  _target_: examples.detection.splits
  root: datasets/boxed_shapes  # drawn on first use. Yours has train/ and val/, each with a JSON file
  classes: null  # a text file with the class names in order; by default, the categories, sorted
  on_error: raise  # for an unreadable file: raise, or skip to use another in its place
  image_size: 64  # the default for image_size
model:
  _target_: examples.detection.create
  backbone: resnet18  # one of timm's ResNets
  pretrained: false  # whether the backbone starts from ImageNet's weights
  rpn_post_nms_top_n_train: 64  # an image's proposals. Any other key of FasterRCNN works too
  rpn_post_nms_top_n_test: 64  # the same in validation
  box_batch_size_per_image: 32  # the proposals that the second stage learns from
monitor: box_map  # it picks best.pt
monitor_mode: max  # higher is better
batch_size: 8  # detectors take small batches
epochs: 4  # enough for the demo
cuda_graph: false  # the number of boxes decides the shapes in its passes
