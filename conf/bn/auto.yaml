# Re-estimate BN statistics after pruning.
kind: auto
