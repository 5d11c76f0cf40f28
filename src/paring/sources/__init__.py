"""Reading the data that several tasks share: what a config names, and what a caller passes."""
