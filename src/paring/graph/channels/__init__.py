"""Which channels belong together, and how to remove or reorder them."""
