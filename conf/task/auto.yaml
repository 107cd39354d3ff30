# Classification, or regression if the targets are floats.
_target_: feedline.training.tasks.from_targets
label_smoothing: ${label_smoothing}  # see config.yaml
