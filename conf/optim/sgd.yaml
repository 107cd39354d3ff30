_target_: torch.optim.SGD
lr: 0.1  # the peak learning rate, for the global batch
momentum: 0.9  # the share of the last update that carries over
nesterov: false  # Nesterov's form of momentum
weight_decay: 1.0e-4  # added to the gradient, times each weight
fused: true  # one kernel for all parameters; with fp16, it also spares the host a wait
