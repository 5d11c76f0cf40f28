# @package _global_
# The unstructured methods side by side.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      prune: magnitude,gradual,sensitive,obs
      prune.sparsity: 0.5,0.8,0.9
      seed: 0,1,2
