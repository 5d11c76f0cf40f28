"""Number formats and sparsity patterns: how values are fitted, rounded and packed."""
