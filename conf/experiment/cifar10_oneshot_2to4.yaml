# @package _global_
# 2:4 with no training, from 1,024 images.
defaults:
  - _cifar10
  - override /prune: obs
prune:
  exclude: ["@first", "@last"]
  refit_dense: true
  iterations: 300
  positions: 262144
calibration:
  views: 3
trainer:
  max_epochs: 0
