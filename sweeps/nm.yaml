# @package _global_
# Accuracy against the N:M pattern.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      prune: asp
      prune.m: 4,8
      prune.n: 1,2,3
      seed: 0,1,2
