# @package _global_
# 2:4 and int8, in one epoch.
defaults:
  - _cifar10
  - override /prune: obs
  - override /quant: qat
  - override /distill: kd
prune:
  exclude: ["@first", "@last"]
  refit_dense: true
  iterations: 200
calibration:
  views: 2
optim:
  lr: 0.01
trainer:
  max_epochs: 1
