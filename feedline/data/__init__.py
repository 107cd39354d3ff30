"""The way from files to batches on the device: plan -> source -> loader -> augmentation."""
