"""The modules that round a weight or an activation during a forward pass."""
