# @package _global_
# Frankle and Carbin, 2019: at 95% sparsity and beyond, a winning ticket beats the same mask with new weights.
defaults: [_lenet, _self_]
hydra:
  sweeper:
    params:
      prune: imp
      prune.rewind: weights
      prune.rounds: 4
      trainer.max_epochs: 16
      prune.control: none,reinitialized
      prune.sparsity: 0.95,0.99
      seed: 0,1,2,3,4
