kind: asp
permute: true
refit: true
