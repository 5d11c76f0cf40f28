kind: srste
n: 2  # kept of every m input channels
m: 4
mask_algo: mask_1d  # mask_1d, mask_2d_greedy, mask_2d_best
permute: false
decay: 2e-4  # of the pruned weights
exclude: []  # globs, or @first and @last
layer_types: null
