"""Image classification data. Nothing here knows of compression."""
