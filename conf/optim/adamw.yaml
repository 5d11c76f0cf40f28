kind: adamw
lr: 3e-4  # unless you set it, 3e-5 for a pretrained model=hf
momentum: 0.9  # beta 1
weight_decay: 0.01
schedule: cosine  # cosine, linear, constant
warmup: 0.03  # a share of the steps
label_smoothing: 0.0
