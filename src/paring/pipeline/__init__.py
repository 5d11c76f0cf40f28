"""The stages of a run. It takes a checked config, and knows nothing of Hydra."""
