# @package _global_
# Accuracy against unstructured sparsity.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      prune: gradual
      prune.sparsity: 0.5,0.7,0.8,0.9,0.95
      seed: 0,1,2
