"""A user's own loss and metric."""
