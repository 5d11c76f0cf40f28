defaults: [_grids]
kind: lsq
calibration: mse
