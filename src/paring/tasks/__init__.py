"""One folder for each task. The modules beside those folders hold what several tasks share."""
