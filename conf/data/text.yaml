# Plain text for a language model, or a table with a column `text` or `messages`. Each file is cut into consecutive windows of tokens.
kind: text
train: null  # for calibration and training; null: the model writes its own calibration text
test: null  # null: the last tenth of train, at most 64 windows
val: null  # null: the end of train, which is then not trained on
sequence_length: null  # in tokens; null: the model's, up to 2048
start_token: true  # begin each window with what the tokenizer puts before a text
test_windows: null  # the first so many; null: all
val_windows: 8  # likewise
batch_size: 4  # of training
