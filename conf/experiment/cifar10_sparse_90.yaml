# @package _global_
# 90% unstructured sparsity, in four epochs.
defaults:
  - _cifar10
  - override /prune: gradual
  - override /distill: kd
prune:
  sparsity: 0.9
  initial_sparsity: 0.6
  end_epoch: 2
  exclude: ["@first", "@last"]
distill:
  temperature: 4.0
optim:
  lr: 0.1
  schedule: linear
trainer:
  max_epochs: 4
