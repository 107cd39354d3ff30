# Any map-style Dataset. Add its arguments with +: +data.train.root=PATH. See docs/data.md.
_target_: feedline.data.sources.from_torch.splits
train:
  _target_: ???  # a class or a function that gives the training Dataset
val: null  # the same for validation, as {_target_: ..., ARGUMENT: ...}; by default, a holdout
test: null  # the same for a test split, which is scored when the run has finished
image_field: null  # for items that are dicts; by default, image or img
target_field: null  # by default, label or target
fields: null  # the further fields to batch, as a [list]; by default, all that hold numbers or text
list_fields: null  # a [list] of those that must arrive as lists, if their shapes seldom differ
targets: auto  # multilabel and regression take whole numbers as floats; auto follows the task
split_column: null  # for a Hugging Face Dataset; by default, one with a usual name; false: none
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share of each class to validate on
root: datasets  # not used, unless you refer to it: '+data.train.root=${data.root}'
classes: null  # a text file with the class names in order; by default, the Dataset's own
on_error: raise  # for an unreadable item: raise, or skip to use another in its place
image_size: null  # the default for image_size: null keeps the size of tensors and arrays
