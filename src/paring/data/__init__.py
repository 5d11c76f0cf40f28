"""Reading images, tables and users' loaders into batches. Nothing here knows of compression."""
