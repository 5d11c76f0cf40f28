defaults: [_grids]
kind: qat
