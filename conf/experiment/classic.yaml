# @package _global_
# Plain magnitude masks, with no permutation, refit or BN re-estimation. Add quant=qat for int8.
defaults:
  - override /prune: asp
  - override /bn: none
prune:
  permute: false
  refit: false
