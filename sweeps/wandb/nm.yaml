name: paring-nm
program: train.py
method: grid
metric:
  name: val/accuracy  # never the test split
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
parameters:
  prune: {value: asp}
  prune.m: {values: [4, 8]}
  prune.n: {values: [1, 2, 3]}
  seed: {values: [0, 1, 2]}
