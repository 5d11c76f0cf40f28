kind: sensitive
# Give one of these three. With none, sparsity is 0.7.
sparsity: null
acc_loss_threshold: null  # the share of the accuracy that each layer may lose by itself
max_drop: null  # the points of accuracy that the whole model may lose
delta_rate: 0.1
sensitivities: null  # a saved sensitivity.json
metric: auto  # auto, accuracy, divergence
per_weight: true
exclude: []
