kind: table
root: null  # a folder of train, val or dev, and test files: CSV, TSV, JSON Lines or Parquet
text: null  # a column, or a list of two; null: the only one besides the label and an index
label: label  # null: the texts have no labels; for task=multilabel, also a list of columns of 0 and 1
prompt: null  # the name of one of an embedding model's prompts; null: its default, if it has one
prefix: null  # for task=seq2seq, the text before each source, as in "translate English to German: "
decimal: null  # point or comma, where a number such as 1.250 has two readings
classes: null  # in the order of the model's outputs: a list, or a file with one name a line; null: the model's, or sorted
tokenizer: null  # a name or a folder; null: the model's
max_length: null  # in tokens; null: the model's, up to 512
batch_size: 32
tuning_batch_size: null  # of the compression stage's training; null: the same
val_share: 0.1  # of the training rows, at most 5,000, where there is no validation split
val_from: train  # or test: half of it validates, for a model that was trained on all of train
test_share: 0.1  # where there is neither a validation nor a test split
split_seed: 0
