# @package _global_
# What the cifar10_* presets share. Each needs data.root, a class-folder CIFAR-10, and weights.
defaults:
  - override /model: resnet20
  - override /data: folder
  - override /optim: sgd
data:
  batch_size: 128
  flip: true
