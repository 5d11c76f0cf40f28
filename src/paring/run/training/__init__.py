"""Training through Lightning's Trainer."""
