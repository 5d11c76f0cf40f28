"""Code shared by the targets whose runtime implements language models itself, and so needs only their weights."""
