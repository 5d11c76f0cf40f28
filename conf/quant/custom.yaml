defaults: [_grids]
kind: custom
