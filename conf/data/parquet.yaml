# Hugging Face's layout: Parquet files with an image column, and the split in each file's name.
_target_: feedline.data.sources.parquet.splits
root: ???  # the folder that holds them, at any depth; or a URL such as s3://BUCKET/PATH
image_column: null  # by default, the only one that holds bytes
label_column: null  # by default, label or labels, or else the only one that has class names; false: none
fields: null  # further columns, as a [list], for a task to read as batch["NAME"]
list_fields: null  # a [list] of those that must arrive as lists, if their shapes seldom differ
targets: auto  # regression takes whole numbers and lists as amounts; auto follows the task
split_column: null  # a column that names the split; by default, one with a usual name; false: none
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share of each class to validate on
cache_dir: ${oc.env:XDG_CACHE_HOME,"~/.cache"}/feedline  # for downloads, and for converted files
classes: null  # a text file with the class names in order; by default, the schema's
on_error: raise  # for an unreadable image: raise, or skip to use another in its place
image_size: 224  # the default for image_size
