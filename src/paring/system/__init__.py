"""Files, memory, random generators and the import of users' code."""
