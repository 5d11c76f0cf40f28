"""What a config may hold. Nothing here loads torch."""
