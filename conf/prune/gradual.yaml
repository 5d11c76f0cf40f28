kind: gradual
# Give one of these two. With neither, sparsity is 0.8.
sparsity: null
ratios: null
initial_sparsity: 0.0
scope: global  # or uniform
block: [1, 1]  # output channels, input channels
start_epoch: 0
end_epoch: null  # null: three quarters of the way to the end
mini_batch_pruning_frequency: 10
regrow: false
exclude: []  # globs, or @first and @last
layer_types: null
