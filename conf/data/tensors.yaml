# One torch.save file per example, under ROOT/train/ and ROOT/val/. See docs/data.md.
defaults:
  - override /augment@_global_.augment: none  # a crop or a flip may falsify the target

_target_: feedline.data.sources.tensors.splits
root: ???  # the folder that holds train/ and val/, or just the files
classes: null  # a text file with the class names in order; by default, the folders or numbers
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
image_key: null  # in files that hold a dict; by default, image or images
target_key: null  # by default, target or targets
class_numbers: null  # if the classes are named by numbers: whether targets are names or places
fields: null  # the further fields to batch, as a [list]; by default, all that hold numbers or text
list_fields: null  # a [list] of those that must arrive as lists, if their shapes seldom differ
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share of each class to validate on
image_size: null  # the default for image_size: null keeps the size that the images have
