"""Tensor maths of sparsity: masks, patterns, checkers, schedules and reconstruction."""
