"""When masks are updated, and to what sparsity."""


def cubic_sparsity(progress: float, start: float, end: float) -> float:
    """Return s(t) = end + (start - end)(1 - t)^3 for t in [0, 1] (Zhu and Gupta, 2017)."""
    return end + (start - end) * (1 - min(max(progress, 0.0), 1.0)) ** 3


def update_steps(first: int, stop: int, frequency: int) -> range:
    """Return the optimizer steps before which masks are updated. There is always at least one."""
    return range(first, max(stop, first + 1), frequency)
