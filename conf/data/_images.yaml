batch_size: 64
tuning_batch_size: null  # of the compression stage's training; null: the same
image_size: null  # null: the model's own, or else the images' own
channels: null
mean: null
std: null
pad: null  # of the random crop; null: an eighth of the size
flip: true
val_share: 0.1  # of the training images, at most 5,000, where there is no validation split
split_seed: 0
workers: 2
memory_mb: 2048  # larger sets are streamed
transforms: null  # more augmentation, as a list of {_target_: ...}; each takes one uint8 image, [C, H, W]
