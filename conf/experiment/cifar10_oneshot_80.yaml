# @package _global_
# 80% unstructured sparsity with no training, from 1,024 images.
defaults:
  - _cifar10
  - override /prune: obs
prune:
  sparsity: 0.8
  exclude: ["@first", "@last"]
  refit_dense: true
calibration:
  views: 2
trainer:
  max_epochs: 0
