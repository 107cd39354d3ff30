# The ImageNet layout: ROOT/train/CLASS/*.jpg and ROOT/val/CLASS/*.jpg.
_target_: feedline.data.sources.folder.splits
root: ???  # the folder that holds train/ and val/, or just the class folders
classes: null  # a text file with the class names in order; by default, the folders, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
val_labels: null  # for a val/ with no class folders: a file of "name,class" lines
encoding: null  # of the classes and val_labels files, such as cp1252; by default, UTF-8 or UTF-16
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share of each class to validate on
listing: auto  # 2; or 1, to find only the files that the first release did, as its runs do
image_size: 224  # the default for image_size
