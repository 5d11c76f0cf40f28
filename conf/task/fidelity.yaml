# No labels: the dense model's outputs are the truth.
kind: fidelity
metric: null  # top_class, cosine or signal; null: the one that suits the output
