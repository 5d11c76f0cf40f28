defaults: [_grids]
kind: ptq
calibration: relative
rounding: auto
bias_correction: true
max_divergence: 0.02
