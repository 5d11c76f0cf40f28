kind: ema
decay: 0.99
