name: paring-methods
program: train.py
method: grid
metric:
  name: val/accuracy  # never the test split
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
parameters:
  prune: {values: [magnitude, gradual, sensitive, obs]}
  prune.sparsity: {values: [0.5, 0.8, 0.9]}
