kind: ema
decay: 0.99
warmup: true
