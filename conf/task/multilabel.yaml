kind: multilabel
metric: null  # micro_f1, or macro_f1
