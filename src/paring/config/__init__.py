"""The keys that a config may hold, their defaults, and their checks. Nothing here loads torch."""
