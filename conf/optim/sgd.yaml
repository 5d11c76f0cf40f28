kind: sgd
lr: 0.01
momentum: 0.9
weight_decay: 1e-4
schedule: cosine  # cosine, linear, constant
warmup: 0.03  # a share of the steps
label_smoothing: 0.0
