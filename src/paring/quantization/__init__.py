"""Tensor maths of quantization: grids, rounding and range estimation."""
