# @package _global_
# Wanda against magnitude, with no training. In this folder: paring train -m -cd . experiment=wanda
defaults:
  - override /prune: magnitude
  - override /bn: none
prune:
  scope: uniform
  exclude: ["@first", "@last"]
trainer:
  max_epochs: 0
hydra:
  sweeper:
    params:
      prune.score: magnitude,wanda.score
      prune.sparsity: 0.5,0.7
