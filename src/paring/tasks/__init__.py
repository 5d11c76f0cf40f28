"""What a model is for: its loss, its metric and its distance from another model."""
