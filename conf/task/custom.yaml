# A callable that gives a paring.CustomTask. Any other key is passed to it, and so are classes and num_classes if it takes them.
kind: custom
_target_: null
