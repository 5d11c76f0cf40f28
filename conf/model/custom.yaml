# Any other key is passed to the callable, and so are num_classes and in_channels if it takes them.
kind: custom
_target_: null
