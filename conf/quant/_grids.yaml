weight_bits: 8
activation_bits: 8
overrides: null  # {glob: {weight_bits: .., activation_bits: ..}}, or a file of that
size_budget: null  # pick each layer's weight bits, for this share of the float size
placement: tensors  # or inputs
quantizable_layer_type: null
exclude: []
calibration: minmax  # minmax, percentile, mse
percentile: 99.99
