_target_: torch.optim.AdamW
lr: 1.0e-3  # the peak learning rate, for the global batch; auto suits it to pretrained weights
betas: [0.9, 0.999]  # the decay of the gradient's mean, and of its square's
weight_decay: 0.05  # applied to the weights directly, times the learning rate
fused: true  # one kernel for all parameters; with fp16, it also spares the host a wait
