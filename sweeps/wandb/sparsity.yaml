name: paring-sparsity
program: train.py
method: grid
metric:
  name: val/accuracy  # never the test split
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
parameters:
  prune: {value: gradual}
  prune.sparsity: {values: [0.5, 0.7, 0.8, 0.9, 0.95]}
  seed: {values: [0, 1, 2]}
