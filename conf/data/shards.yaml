# Uncompressed tar files in the WebDataset layout. pack.py makes them from a folder.
_target_: feedline.data.sources.shards.splits
root: ???  # the folder that holds them, or train/ and val/; or a URL such as s3://BUCKET/PATH
fields: null  # further members, as a [list] of extensions such as txt, json and npy: docs/fields.md
list_fields: null  # a [list] of those that must arrive as lists, if their shapes seldom differ
classes: null  # a text file with the class names in order; by default, ROOT/classes.txt
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share of each class to validate on
index_dir: ${oc.env:XDG_CACHE_HOME,"~/.cache"}/feedline/shards  # where the indexes are kept
cache_dir: ${oc.env:XDG_CACHE_HOME,"~/.cache"}/feedline  # where a URL's files are kept
cache_gb: null  # how much of all URLs' indexed shards is kept there; by default, half of the free disk
image_size: 224  # the default for image_size
