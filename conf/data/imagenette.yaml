# Ten of ImageNet's classes, chosen by fast.ai, at 320 px. Downloaded on first use.
_target_: feedline.data.sources.imagenette.splits
root: datasets/imagenette  # where it is kept
url: https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz  # or a mirror
md5: 3df6f0d01a2c9592104656642f5e78a3  # of that archive
classes: null  # a text file with the class names in order; by default, the folders, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
image_size: 224  # the default for image_size
