"""The `cuda` target: `model.pt2`, on the sparse and narrow tensor cores of NVIDIA's GPUs."""
