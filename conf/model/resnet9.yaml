# For images of about 32 px, written out in models/resnet9.py.
_target_: feedline.models.resnet9.ResNet9
width: 64  # channels in the first layer
pretrained: false  # there are no pretrained weights for it
static: null  # whether cuda_graph=auto may skip its Python; by default, only libraries' code
