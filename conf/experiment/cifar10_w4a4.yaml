# @package _global_
# 4-bit weights and activations, with the first and last layer at 8 bits, in three epochs.
defaults:
  - _cifar10
  - override /quant: lsq
  - override /distill: kd
quant:
  weight_bits: 4
  activation_bits: 4
  overrides:
    "@first": {weight_bits: 8, activation_bits: 8}
    "@last": {weight_bits: 8, activation_bits: 8}
optim:
  lr: 0.01
trainer:
  max_epochs: 3
