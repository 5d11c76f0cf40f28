# @package _global_
# Accuracy against bit widths.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quant: lsq
      quant.weight_bits: 2,3,4,8
      quant.activation_bits: 4,8
      seed: 0,1,2
