# The data that is passed to paring.compress.
kind: given
batch_size: 32  # of a Dataset, a tensor or texts; loaders and lists of batches keep their own
val_share: 0.1  # that is set aside, at most 5,000 samples, where `val` is not given
test_share: 0.1  # the same for `test`
split_seed: 0
max_length: null  # of texts, in tokens; null: the model's, up to 512
prefix: null  # for task=seq2seq, the text before each source
