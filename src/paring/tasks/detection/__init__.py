"""Finding objects in images, as boxes."""

TARGETS = "paring.tasks.detection.source.completed"
METRICS = ("map", "map50")
