# @package _global_
# Evci et al., 2020: RigL beats a fixed random mask, which is `drop=0`.
defaults: [_lenet, _self_]
hydra:
  sweeper:
    params:
      prune: rigl
      trainer.max_epochs: 10
      prune.drop: 0.3,0
      prune.sparsity: 0.9
      seed: 0,1,2,3,4
