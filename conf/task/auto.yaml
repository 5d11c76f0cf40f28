# From the model and the data.
kind: auto
metric: null  # null: the task's usual one
