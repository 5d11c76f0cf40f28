# @package _global_
# Tanaka et al., 2020: at extreme sparsity SynFlow still trains, where one-shot scores empty a layer.
defaults: [_lenet, _self_]
hydra:
  sweeper:
    params:
      prune: init
      trainer.max_epochs: 2
      prune.score: synflow,snip,magnitude
      prune.sparsity: 0.99,0.999
      seed: 0,1,2,3,4
