# torchvision's segmentation models. This one is light enough for a CPU.
_target_: feedline.models.from_torchvision.create
name: lraspp_mobilenet_v3_large  # or deeplabv3_resnet50, fcn_resnet50 and their like
pretrained: false  # start the backbone from ImageNet's weights, downloaded on first use
