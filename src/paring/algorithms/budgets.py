"""Planning each layer's sparsity or bits, from curves that say how much is lost when that layer alone is compressed.

One limit on the loss is common to all layers, and each is compressed as far as that limit allows. With a limit of 0.01,
a robust layer may get 90% zeros, and a sensitive one 30%. The limit is raised until the plan compresses enough.

`least_loss_within` plans in another way: it picks one of each layer's alternatives, so that the summed loss is small.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from paring.errors import ParingError, require_choice
from paring.records.metrics import metric_in
from paring.records.scans import Table, axis_of

Plan = TypeVar("Plan")
Curve = tuple[NDArray[np.float64], NDArray[np.float64]]
"""A layer's levels (sparsities or bits) from mildest to harshest, and the loss at each. The losses never fall."""
Curves = Mapping[str, Curve]
"""Each layer's curve."""
Sizes = Mapping[str, int]
"""Each layer's number of weights."""
Ratios = dict[str, float]
"""Each layer's sparsity."""
Widths = dict[str, int]
"""Each layer's bits for a weight."""
METRICS = ("accuracy", "divergence")
_LOSS_BISECTIONS = 60  # these steps only read the curves, so they can go on to the precision of a float
_SPARSITY_BISECTIONS = 9  # each of these evaluates the model; nine find the sparsity to within 0.002
_MOST_SPARSITY = 0.999  # `extrapolated` continues a curve up to this sparsity


def curves_of(table: Table, metric: str, divisors: Mapping[str, float]) -> dict[str, Curve]:
    """Return the loss curve of each layer in `divisors`, from a scan's `table`, divided by that layer's divisor.

    The table has the model's scores with one layer at a time compressed to each level. The metric `accuracy` stands
    for whichever score the table has, and its loss is the share of the baseline's score that is lost. `divergence` is
    the distance from the uncompressed model's outputs. A sparsity curve starts at (0, 0).
    """
    require_choice("metric", metric, METRICS)
    axis = axis_of(table)  # "sparsity" or "bits"
    score = metric_in(table)  # describes the task's own score, such as accuracy or perplexity
    key = score.name if metric == "accuracy" else metric
    if metric == "accuracy" and table["baseline"] <= 0:
        raise ParingError(
            f"the model scores {table['baseline']:g} on validation, so there is no {score.title} to budget"
        )
    curves = {}
    for name, divisor in divisors.items():
        # The mildest level comes first, which is the lowest sparsity or the most bits.
        points = sorted(table["layers"][name], key=lambda point: point[axis], reverse=axis == "bits")
        if any(key not in point for point in points):
            raise ParingError(f"the sensitivity table has no {key} for {name}; use metric=accuracy")
        levels = [point[axis] for point in points]
        losses = [point[key] for point in points]
        if metric == "accuracy":  # `score.sign` is -1 for a score where lower is better
            losses = [score.sign * (1 - value / table["baseline"]) for value in losses]
        if axis == "sparsity":
            levels = [0.0, *levels]
            losses = [0.0, *losses]
        # Noise can make a measured loss negative, or lower than a milder level's. The running maximum removes both.
        curves[name] = np.array(levels), np.maximum.accumulate(np.maximum(losses, 0.0)) / divisor
    return curves


def ratios_within(curves: Curves, loss: float) -> Ratios:
    """Return each layer's largest sparsity whose interpolated loss is at most `loss`."""
    ratios = {}
    for name, (levels, losses) in curves.items():
        beyond = bisect_right(losses, loss)  # the first point that loses more
        ratio = levels[beyond - 1]
        if beyond < len(levels):
            share = (loss - losses[beyond - 1]) / (losses[beyond] - losses[beyond - 1])
            ratio += share * (levels[beyond] - ratio)
        ratios[name] = float(ratio)
    return ratios


def _most_loss(curves: Curves) -> float:
    return max(float(losses[-1]) for _, losses in curves.values())


def _turning_point(high: float, halvings: int, reached: Callable[[float], bool]) -> tuple[float, float]:
    """Bisect the range from 0 to `high`, and return the two values between which `reached` turns true."""
    low = 0.0
    for _ in range(halvings):
        middle = (low + high) / 2
        if reached(middle):
            high = middle
        else:
            low = middle
    return low, high


def mildest_sufficient_plan(curves: Curves, plan_at: Callable[[float], Plan], enough: Callable[[Plan], bool]) -> Plan:
    """Return the mildest plan for which `enough(plan)` holds, or else the harshest plan.

    `plan_at(loss)` gives the plan in which no layer loses more than `loss`.
    """
    _, loss = _turning_point(_most_loss(curves), _LOSS_BISECTIONS, lambda loss: enough(plan_at(loss)))
    return plan_at(loss)


def weighted_mean(ratios: Mapping[str, float], sizes: Sizes) -> float:
    """Return the mean of the layers' ratios, weighted by their sizes."""
    return sum(ratios[name] * sizes[name] for name in ratios) / sum(sizes[name] for name in ratios)


def extrapolated(curves: Curves) -> Curves:
    """Continue each curve past its last measured level, with a loss that grows as 1 / (1 - sparsity)^2."""
    # A curve grows from at least this loss, so that one with no loss grows too. 1e-12 is for when no curve has any.
    least = _most_loss(curves) * 1e-3 or 1e-12
    result = {}
    for name, (levels, losses) in curves.items():
        # Each new level halves the density. Ten halvings take any curve past `_MOST_SPARSITY`.
        new_levels = 1 - (1 - levels[-1]) * 0.5 ** np.arange(1, 11)
        new_levels = new_levels[new_levels <= _MOST_SPARSITY]
        growth = ((1 - levels[-1]) / (1 - new_levels)) ** 2
        result[name] = np.append(levels, new_levels), np.append(losses, max(losses[-1], least) * growth)
    return result


def ratios_for_sparsity(curves: Curves, sizes: Sizes, target: float) -> Ratios:
    """Return ratios whose mean, weighted by size, is `target`."""
    longer = extrapolated(curves)
    ratios = mildest_sufficient_plan(
        longer, partial(ratios_within, longer), lambda plan: weighted_mean(plan, sizes) >= target
    )
    reached = weighted_mean(ratios, sizes)
    if reached < target - 1e-9:
        raise ParingError(f"sparsity={target} is out of reach: the plan can give at most {reached:.4f}")
    # Flat stretches of a curve make the plan jump past the target, so it is scaled back.
    return {name: ratio * target / reached if reached else 0.0 for name, ratio in ratios.items()}


def sparsest_within(curves: Curves, sizes: Sizes, acceptable: Callable[[Ratios], bool]) -> Ratios:
    """Return the sparsest plan that is `acceptable`, by bisection on the overall sparsity.

    `acceptable` evaluates the whole plan, since the curves of single layers do not bound the loss of all together.
    """
    plan_at = partial(ratios_for_sparsity, curves, sizes)
    # Search the sparsities up to 0.99, and take the one just before the plan stops being acceptable.
    sparsity, _ = _turning_point(0.99, _SPARSITY_BISECTIONS, lambda sparsity: not acceptable(plan_at(sparsity)))
    return plan_at(sparsity)


def bits_for_size(curves: Curves, sizes: Sizes, budget: float, densities: Mapping[str, float] | None = None) -> Widths:
    """Return weight bits for each layer, so that the weights take at most the share `budget` of their float size.

    `densities` has the share of non-zero weights in each pruned layer. Such a layer may be stored without its zeros,
    which costs one extra bit for each weight, zero or not.
    """
    densities = densities or {}

    def share(plan: Widths) -> float:
        """Return the weights' size as a share of their size in float32, with each layer stored in its smaller form."""
        stored = {name: min(bits, 1 + bits * densities.get(name, 1)) for name, bits in plan.items()}
        return weighted_mean(stored, sizes) / 32

    def fits(plan: Widths) -> bool:
        return share(plan) <= budget + 1e-9

    def plan_at(loss: float) -> Widths:
        """Give each layer the fewest bits that lose at most `loss`, or its most bits if even those lose more."""
        plan = {}
        for name, (bits, losses) in curves.items():
            last_within = bisect_right(losses, loss) - 1  # -1 if every point loses more
            plan[name] = int(bits[max(last_within, 0)])
        return plan

    plan = mildest_sufficient_plan(curves, plan_at, fits)
    if not fits(plan):
        raise ParingError(f"size_budget={budget} is out of reach: the narrowest widths take {share(plan):.4f}")
    return plan


def best_metric(table: Table) -> str:
    """Return `divergence` where the table has it, since accuracy on a small sample is noisy."""
    has_divergence = all("divergence" in point for curve in table["layers"].values() for point in curve)
    return "divergence" if has_divergence else "accuracy"


def least_loss_within(options: Sequence[Sequence[tuple[float, float]]], budget: float) -> list[int]:
    """Choose one (cost, loss) from each list, so that the costs fit `budget` and the total loss is small.

    Returns the index of the choice in each list. It starts from the cheapest choices, and keeps making the change that
    saves most loss for its added cost and still fits.
    """
    chosen = [alternatives.index(min(alternatives)) for alternatives in options]
    budget_left = budget - sum(cost for cost, _ in map(min, options))
    while True:
        changes = []  # those that fit; each starts with the loss saved for its cost, so that `max` takes the best
        for list_index, alternatives in enumerate(options):
            cost_now, loss_now = alternatives[chosen[list_index]]
            for index, (cost, loss) in enumerate(alternatives):
                added_cost = cost - cost_now
                if loss < loss_now and 0 <= added_cost <= budget_left:
                    changes.append(((loss_now - loss) / (added_cost + 1e-9), list_index, index, added_cost))
        if not changes:
            return chosen
        _, list_index, index, added_cost = max(changes)
        budget_left -= added_cost
        chosen[list_index] = index
