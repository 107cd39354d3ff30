# @package _global_
# examples/dino.py, sized for images of 32 px. For photos, add: augment=dino image_size=224
defaults:
  - override /optim: adamw
  - override /task: null

task:
  _target_: examples.dino.Dino
  embedding: 64  # the size of the model's output
  prototypes: 256  # that the student and the teacher choose among
  momentum: 0.95  # the share of itself that the teacher keeps at each step; longer runs want 0.996
  student_temperature: 0.1  # its cosines are divided by this
  teacher_temperature: 0.04  # lower, so that the teacher is surer than the student
  neighbours: 20  # that vote on a validation image's class
monitor: knn  # it picks best.pt
epochs: 4  # enough for the demo data
augment:
  views:  # two large ones, and then the small ones
    - {count: 2, scale: [0.4, 1.0]}
    - {count: 4, image_size: 16, scale: [0.1, 0.4]}
  jitter: [0.4, 0.4, 0.2, 0.1]  # brightness, contrast, saturation and hue
  gray: 0.2  # of the views
