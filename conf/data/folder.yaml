defaults: [_images]
kind: folder
root: null
test_share: 0.1  # where the folder has no splits
skip_unreadable: false
