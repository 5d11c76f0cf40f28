# Any of torch's optimizers. Any other key is passed to it.
kind: custom
_target_: null
lr: 1e-3
weight_decay: 0.0
schedule: cosine  # cosine, linear, constant
warmup: 0.03  # a share of the steps
label_smoothing: 0.0
