defaults: [_grids]
kind: ptq
calibration: relative
rounding: sequential
bias_correction: true
