weight_bits: 7
activation_bits: 8
activation_grid: auto
placement: auto
smoothing: true
mixed: true
