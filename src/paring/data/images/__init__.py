"""Images in class folders, and the built-in image sets."""
