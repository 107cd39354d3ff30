# Several labels for each image. It is scored by mAP and F1.
_target_: feedline.training.tasks.multilabel
label_smoothing: ${label_smoothing}  # see config.yaml
