# Any of Lightning's loggers. Any other key is passed to it.
kind: custom
_target_: null
