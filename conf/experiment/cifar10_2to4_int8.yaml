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
fold:
  freeze_bn_delay: 0  # the teacher runs on its running statistics too
optim:
  lr: 0.003
trainer:
  max_epochs: 1
