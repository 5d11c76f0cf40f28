kind: classification
metric: null  # accuracy, top5, f1 or balanced_accuracy; null: accuracy
