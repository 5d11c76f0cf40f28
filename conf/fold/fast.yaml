kind: fast
freeze_bn_delay: auto  # optimizer steps; auto: the last fifth is frozen; null: never
pairs: null  # {conv: norm}, besides those found
