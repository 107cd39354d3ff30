# @package _global_
# torchvision's first ResNet-50 recipe. docs/recipes.md lists the differences.
defaults:
  - override /data: folder
  - override /loader: gpu_decode
  - override /model: resnet50

epochs: 90  # with conf/optim/sgd.yaml as it is
batch_size: 256  # 8 GPUs of 32
schedule:
  warmup_epochs: 0  # none
  decay: step  # to a tenth, every 30 epochs
