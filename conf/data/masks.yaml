# ROOT/train/images/NAME.jpg with ROOT/train/masks/NAME.png, and likewise val/. See docs/fields.md.
_target_: feedline.data.sources.with_masks.splits
root: datasets/demo_masks  # the folder that holds train/ and val/; this one is drawn on first use
classes: null  # a text file with the class names in order; by default, the numbers in the masks
palette: null  # for masks in colours: each class's [R,G,B], in order
ignore_colour: null  # and the [R,G,B] of pixels that have no label
black_and_white: null  # whether 255 is a second class, not "no label"; by default, if alone
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share to validate on
image_size: 512  # the default for image_size
