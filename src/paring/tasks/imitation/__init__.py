"""Code that is shared by the tasks that take the dense model's outputs as the truth."""
