kind: channels
score: taylor
refit: true
