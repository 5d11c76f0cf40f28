# @package _global_
# 90% unstructured sparsity, in four epochs.
defaults:
  - _cifar10
  - override /prune: obs
  - override /distill: kd
prune:
  sparsity: 0.9
  exclude: ["@first", "@last"]
optim:
  lr: 0.03
trainer:
  max_epochs: 4
