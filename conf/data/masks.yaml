# Image files, each with a mask. docs/segmentation.md has the keys for well-known data sets.
_target_: feedline.data.sources.with_masks.splits
root: datasets/demo_masks  # the folder under which the patterns lie; this one is drawn on first use
images: SPLIT/images/NAME.*  # SPLIT is train, val or test; NAME is what a pair shares; * is anything
masks: SPLIT/masks/NAME.*  # likewise. With no SPLIT in any pattern, a share is held out
lists: null  # text files with each split's names, as in ImageSets/Segmentation/SPLIT.txt
classes: null  # a text file with the class names in order; by default, the numbers in the masks
ignore_index: null  # the mask value that means no label, or a [list]; the rest are the classes
threshold: null  # for two classes with soft edges, or as JPEG: the level from which is foreground
palette: null  # for masks in colours: each class's [R,G,B], in order; false goes by files' indices
ignore_colour: null  # and the [R,G,B] of pixels that have no label
black_and_white: null  # whether 255 is a second class, not "no label"; by default, if alone
alpha: null  # whether a mask is its file's alpha channel; needed only if that holds a shape
upright: null  # whether masks fit photos after their EXIF turn; needed only if no size tells
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share to validate on
image_size: 512  # the default for image_size
