# @package _global_
# Half the MACs by removing channels, in three epochs.
defaults:
  - _cifar10
  - override /prune: channel
  - override /bn: reestimate
  - override /distill: _after_cut
prune:
  macs: 0.5
  score: obs
optim:
  lr: 0.03
trainer:
  max_epochs: 3
