# The module that is passed to paring.compress.
kind: given
