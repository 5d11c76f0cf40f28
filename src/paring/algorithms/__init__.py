"""The mathematics of compression. Tensors go in and tensors come out, and no model is known here."""
