# Learns from two views of each image, without labels. It is scored by k nearest neighbours.
_target_: feedline.tasks.simclr.SimCLR
embedding: 512  # the size of the model's output
hidden: 1024  # of the projection's two inner layers
projection: 128  # and of what the loss compares
temperature: 0.2  # a lower one stresses the nearest negatives
neighbours: 20  # that vote on a validation sample's class
decorrelation: 0.0  # not in the paper: the weight of the embeddings' mean squared cosine in the loss
