kind: channel
score: taylor
refit: true
