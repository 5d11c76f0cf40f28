"""From the words of a recipe to a run's record. All that touches Hydra is here."""
