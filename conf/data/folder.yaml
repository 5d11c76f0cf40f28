defaults: [_images]
kind: folder
root: null
test_share: 0.1  # where the folder has no splits
skip_unreadable: false
classes: null  # in the order of the model's outputs: a list, or a file with one name a line; null: sorted
ignore: auto  # the value in masks that is not scored, or null; auto: 255, where that cannot be a class
bit_depth: null  # that 16-bit files use; null: the fewest of 8, 10, 12, 14 and 16 that hold them all
