# For networks in which a batch norm follows every convolution. The values suit model=speednet.
_target_: feedline.training.muon.Muon
lr: 0.24  # the peak learning rate of the convolutions
momentum: 0.6  # theirs
rounds: 3  # of the iteration that makes their updates orthogonal
sgd_scale: 440  # the rate of all other weights, as a multiple of lr
sgd_momentum: 0.85  # theirs
weight_decay: 0.11  # at each step those shrink by this share, times lr
capturable: true  # cuda_graph=true may record its step
