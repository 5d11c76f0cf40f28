kind: obs
permute: true
