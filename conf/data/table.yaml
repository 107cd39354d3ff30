# Image files under a folder, labelled by a CSV or TSV file. Obvious columns need no key.
_target_: feedline.data.sources.table.splits
root: ???  # the folder that holds the images, at any depth
table: null  # the file; by default, the only .csv or .tsv file in root
file_column: null  # the column that names each image
label_column: null  # the column of targets, or a [list,of,them]
split_column: null  # a column of train, val and test; without one, a share is held out
group_column: null  # a column, such as the patient, whose groups each stay on one side
separator: null  # between the labels in a cell; by default | ; or , if any has one, or else a space
targets: auto  # classes, multilabel or regression; auto follows the task, and then the cells
holdout: 0.1  # with no validation rows: the share to validate on
classes: null  # a text file with the class names in order; by default, the labels, sorted
on_error: raise  # for an unreadable file: raise, or skip to use another in its place
image_size: 224  # the default for image_size
