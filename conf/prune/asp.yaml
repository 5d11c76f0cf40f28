kind: asp
n: 2  # kept of every m input channels
m: 4
mask_algo: mask_1d  # mask_1d, mask_2d_greedy, mask_2d_best
permute: true  # reorder channels first
refit: true  # choose the masks, and correct the kept weights, by a quick second-order fit
exclude: []  # globs, or @first and @last
layer_types: null
