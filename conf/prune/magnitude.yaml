kind: magnitude
# Give one of these three. With none, sparsity is 0.5.
sparsity: null
ratios: null  # {glob: sparsity}, or a YAML or JSON file of that
threshold: null
scope: global  # or uniform
block: [1, 1]  # output channels, input channels
start_epoch: 0
end_epoch: null  # null: three quarters of the way to the end
mini_batch_pruning_frequency: 50
regrow: false
exclude: []  # globs, or @first and @last
layer_types: null
