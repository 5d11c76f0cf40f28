"""What a model is: how it is called, its traced graph, and its coupled channels."""
