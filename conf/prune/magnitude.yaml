kind: magnitude
