# The ImageNet layout: ROOT/train/CLASS/*.jpg and ROOT/val/CLASS/*.jpg.
_target_: feedline.data.sources.folder.splits
root: ???  # the folder that holds train/ and val/, or just the class folders
classes: null  # a text file with the class names in order; by default, the folders, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
val_labels: null  # for a val/ with no class folders: a file of "name,class" lines
holdout: 0.1  # with no train/ and val/: the share of each class to validate on
listing: auto  # 2; or 1, to find only the files that the first release did, as its runs do
image_size: 224  # the default for image_size
