# Plain text for a language model, or a table with a column `text`. Each file is tokenized once, and cut into consecutive windows.
kind: text
train: null  # for calibration and training
test: null
val: null  # null: the end of train, which is then not trained on
sequence_length: null  # in tokens; null: the model's, up to 2048
start_token: true  # begin each window with what the tokenizer puts before a text
test_windows: null  # the first so many; null: all
val_windows: 8  # likewise
batch_size: 4  # of training
