defaults: [_grids]
kind: ptq
calibration: mse
rounding: gptq  # or nearest
