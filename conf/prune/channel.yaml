kind: channel
# Give one of these two. With neither, macs is 0.5.
macs: null  # the share of the MACs that is left
sparsity: null  # the share of each layer's channels that goes
score: taylor  # l1, bn_scale, taylor
allocation: score  # score, uniform, sensitivity
refit: true  # least squares moves the work of removed channels onto the others
round_to: 8
max_ratio: 0.9
sensitivities: null  # a saved filter scan
delta_rate: 0.25
exclude: []
