"""`target=cuda`: a PyTorch program for tensor cores."""
