# Image files under a folder, labelled by a CSV, TSV or JSON Lines file. Obvious columns need no key.
_target_: feedline.data.sources.table.splits
root: ???  # the folder that holds the images, at any depth
table: null  # the file; by default, the only table in root, or one for each split
encoding: null  # of the table and the classes file, such as cp1252; by default, UTF-8 or UTF-16
delimiter: null  # comma, semicolon, tab or space; by default, the one that the table shows
file_column: null  # the column that names each image
path_prefix: null  # what the paths begin with in place of root, as on another machine
label_column: null  # the column of targets, or a [list,of,them]; false: none
targets: auto  # classes, multilabel or regression; auto follows the task, and then the cells
separator: null  # between the labels in a cell; by default | ; or , if any has one, or else a space
blank_as: null  # 0 or 1: what a blank cell means, in columns of flags
minus_one_as: null  # the same for -1; by default 0, where the flags are all -1 or 1
split_column: null  # a column that names the split; by default, one with a usual name; false: none
fields: null  # further columns, as a [list], for a task to read as batch["NAME"]
list_fields: null  # a [list] of those that are text, though they look like numbers
group_column: null  # a column, such as the patient, whose groups each stay on one side; or false
train_split: null  # the part to train on, or a [list], if its name does not tell: docs/splits.md
val_split: null  # the one that picks best.pt, or that mode=eval scores; false holds a share out
test_split: null  # the one that is scored when the run has finished; false scores none
holdout: 0.1  # with no validation split: the share to validate on
classes: null  # a text file with the class names in order; by default, the labels, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
image_size: 224  # the default for image_size
