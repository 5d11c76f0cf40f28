# Re-estimate BN statistics after pruning, and again at the very end, after post-training quantization.
kind: reestimate
