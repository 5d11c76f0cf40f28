kind: binary
metric: null  # accuracy, auc, or iou
