"""How methods, tasks and targets are declared and registered. Nothing here loads torch."""
