# @package _global_
# Renda et al., 2020: rewinding the learning rate beats fine-tuning. Each round halves the weights, and gives a point.
defaults: [_lenet, _self_]
hydra:
  sweeper:
    params:
      prune: imp
      prune.sparsity: 0.984375
      prune.rounds: 6
      trainer.max_epochs: 24
      prune.rewind: learning_rate,none
      seed: 0,1,2,3,4
