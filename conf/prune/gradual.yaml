kind: gradual
