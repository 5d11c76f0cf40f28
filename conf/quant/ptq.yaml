defaults: [_grids]
kind: ptq
calibration: mse
