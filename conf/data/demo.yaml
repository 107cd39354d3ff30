# Small JPEG files of six patterns, generated on first use.
_target_: feedline.data.sources.demo.splits
root: datasets/demo  # where they are kept
classes: null  # a text file with the class names in order; by default, the folders, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
image_size: 32  # the default for image_size
