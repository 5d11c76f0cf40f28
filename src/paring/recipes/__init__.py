"""From a recipe's overrides to a run's record. The code that sets up Hydra and composes configs is here."""
