# @package _global_
# 2:4 and int8, in one epoch.
defaults:
  - _cifar10
  - override /prune: obs
  - override /quant: qat
  - override /distill: kd
prune:
  exclude: ["@first", "@last"]
distill:
  temperature: 4.0
optim:
  lr: 0.02
trainer:
  max_epochs: 1
