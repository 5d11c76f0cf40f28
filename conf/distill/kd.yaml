kind: kd
teacher: dense  # dense, ema, or a Paring checkpoint or file of weights
alpha: 0.9
temperature: 2.0
decay: 0.99  # of the ema teacher
