name: paring-learning_rate
program: train.py
method: bayes
metric:
  name: val/accuracy  # never the test split
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
parameters:
  prune: {value: asp}
  quant: {value: qat}
  optim.lr: {distribution: log_uniform_values, min: 0.00001, max: 0.01}
