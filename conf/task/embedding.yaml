kind: embedding
metric: null  # neighbours or cosine; for a cross-encoder, rank
