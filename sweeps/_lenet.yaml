# @package _global_
# What the papers' sweeps share: LeNet-300-100 on all of Fashion-MNIST, with the baseline's schedule in every training.
defaults:
  - override /model: lenet
  - override /data: fashion_mnist
data:
  pad: 0
  flip: false
baseline:
  epochs: 4
  lr: 2e-3
  weight_decay: 0.0
optim:
  lr: 2e-3
  weight_decay: 0.0
  warmup: 0.15
hydra:
  mode: MULTIRUN
