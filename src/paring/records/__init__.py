"""The types of the files that a run, a scan and a search store. Nothing here loads torch."""
