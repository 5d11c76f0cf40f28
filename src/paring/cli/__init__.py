"""The commands, and all that touches Hydra."""
