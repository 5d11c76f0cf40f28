kind: obs
sparsity: null  # null: n:m
scope: global  # or uniform
n: 2  # kept of every m input channels
m: 4
mask_algo: mask_1d  # mask_1d, mask_2d_greedy, mask_2d_best
permute: true
damping: 0.01
iterations: 100
positions: 131072  # output positions sampled in each layer
refit_dense: false  # also refit the layers that stay dense
exclude: []  # globs, or @first and @last
layer_types: null
