# A class for each pixel. It is scored by mIoU.
_target_: feedline.tasks.segmentation.Segmentation
