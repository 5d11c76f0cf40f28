kind: segmentation
metric: null  # miou
