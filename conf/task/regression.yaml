# One or more numbers for each image.
_target_: feedline.training.tasks.regression
