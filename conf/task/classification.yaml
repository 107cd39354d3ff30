# One class for each image.
_target_: feedline.training.tasks.classification
label_smoothing: ${label_smoothing}  # see config.yaml
