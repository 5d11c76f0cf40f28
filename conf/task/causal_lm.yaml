kind: causal_lm
metric: null  # perplexity
