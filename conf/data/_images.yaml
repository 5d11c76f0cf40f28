batch_size: 64
tuning_batch_size: null  # of the compression stage's training; null: the same
image_size: null  # null: the model's own, or else the images' own
channels: null
mean: null
std: null
pad: null  # of the random crop; null: an eighth of the size
flip: false  # mirror half of the training images; wrong where left and right tell classes apart
val_share: 0.1  # of the training images, at most 5,000, where there is no validation split
val_from: train  # or test: half of it validates, for a model that was trained on all of train
split_seed: 0
workers: null  # that read images; null: 2, or for a GPU one fewer than torch has threads
memory_mb: 2048  # larger sets are streamed
transforms: null  # more augmentation, as a list of {_target_: ...}; each takes one uint8 image, [C, H, W]
