kind: kd
decay: 0.99
precision: auto
