defaults:
  - sgd
  - _self_

nesterov: true  # SGD, with Nesterov's form of momentum
