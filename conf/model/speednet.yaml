# For images of about 32 px, and for optim=muon. It is written out in models/speednet.py.
_target_: feedline.models.speednet.SpeedNet
widths: [96, 384, 384]  # channels in each block, which halves the image's sides
shift: 2  # in training, each image is moved by up to this many pixels
pretrained: false  # there are no pretrained weights for it
static: true  # cuda_graph=auto may skip its Python. Without that, the host could not keep up
