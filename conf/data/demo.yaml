# Small JPEG files of six patterns, generated on first use.
_target_: feedline.data.sources.demo.splits
root: datasets/demo  # where they are kept
classes: null  # a text file with the class names in order; by default, the folders, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
image_size: 32  # the default for image_size
