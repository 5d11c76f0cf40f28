"""Predicting a number or a tensor."""

METRICS = ("rmse", "mae", "psnr")
