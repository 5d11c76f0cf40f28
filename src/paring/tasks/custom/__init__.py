"""A user's own loss and metric."""

METRICS: tuple[str, ...] = ()
