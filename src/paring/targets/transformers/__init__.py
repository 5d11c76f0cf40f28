"""A language model as a folder that `transformers` and vLLM load."""
