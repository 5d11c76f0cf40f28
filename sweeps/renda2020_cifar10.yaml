# @package _global_
# Renda et al., 2020, at full length, for a GPU: ResNet-56 on CIFAR-10. Each round removes a fifth of the weights and
# trains for 182 epochs. The baseline is trained with AdamW, and the schedule is a cosine, where the paper has SGD and steps.
defaults:
  - override /model: resnet56
  - override /data: cifar10
  - override /optim: sgd
baseline:
  epochs: 182
optim:
  lr: 0.1
  weight_decay: 2e-4
  warmup: 0.0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      prune: imp
      prune.sparsity: 0.9648
      prune.rounds: 15
      trainer.max_epochs: 2730
      prune.rewind: learning_rate,none
      seed: 0,1,2
