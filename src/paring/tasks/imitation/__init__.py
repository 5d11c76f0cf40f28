"""What the tasks share that take the dense model's outputs as the truth."""
