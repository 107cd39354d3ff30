# Four convolutions, written out in models/small.py.
_target_: feedline.models.small.SmallNet
width: 16  # channels in the first layer
dropout: 0.0  # before the head
pretrained: false  # there are no pretrained weights for it
