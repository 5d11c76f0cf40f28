"""The fast evaluation that scans use on a CPU."""
