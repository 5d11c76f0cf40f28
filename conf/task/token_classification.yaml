kind: token_classification
metric: null  # entity_f1
