defaults: [_grids]
kind: ptq
calibration: mse
rounding: sequential
bias_correction: true
