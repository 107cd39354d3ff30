# A class for each pixel. It is scored by mIoU.
_target_: feedline.tasks.segmentation.Segmentation
dice: 1.0  # the weight of the Dice loss, which is added to the cross-entropy and helps small classes
