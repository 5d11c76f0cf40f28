kind: channels
score: obs
refit: true
