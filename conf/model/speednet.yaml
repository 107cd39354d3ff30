# For images of about 32 px, and for optim=muon. It is written out in models/speednet.py.
_target_: feedline.models.speednet.SpeedNet
widths: [64, 256, 256]  # channels in each block, which halves the image's sides
pretrained: false  # there are no pretrained weights for it
static: null  # whether cuda_graph=auto may skip its Python; by default, only libraries' code
