kind: kd
decay: 0.99
