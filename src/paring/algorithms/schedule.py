"""How the sparsity rises during gradual pruning."""


def cubic_sparsity(progress: float, start: float, end: float) -> float:
    """Return s(t) = end + (start - end)(1 - t)^3 (Zhu and Gupta, 2017). t is `progress`, limited to [0, 1]."""
    return end + (start - end) * (1 - min(max(progress, 0.0), 1.0)) ** 3
