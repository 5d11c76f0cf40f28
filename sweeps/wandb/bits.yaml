name: paring-bits
program: train.py
method: grid
metric:
  name: val/accuracy  # never the test split
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
parameters:
  quant: {value: lsq}
  quant.weight_bits: {values: [2, 3, 4, 8]}
  quant.activation_bits: {values: [4, 8]}
