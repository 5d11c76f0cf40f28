defaults: [_grids]
kind: lsq
