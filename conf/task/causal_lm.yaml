kind: causal_lm
metric: null  # perplexity, or divergence: the KL from the dense model
