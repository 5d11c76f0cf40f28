"""Whether two methods differ, from their scores on the same seeds and the same test samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

_MOST_SEEDS = 1000  # `more_seeds` looks no further than this


@dataclass(frozen=True)
class Difference:
    """Holds the mean difference between two methods' scores, and its two-way analysis of variance.

    The differences form a table with a row for each seed and a column for each block of test samples. Both count as
    random effects: the result should hold for other seeds and other samples too. `seeds` and `blocks` are the table's
    sizes. The last three fields are its mean squares, which measure how much the rows' means differ, how much the
    columns' means do, and what variation is left besides.
    """

    mean: float
    seeds: int
    blocks: int
    between_seeds: float
    between_blocks: float
    residual: float

    def margin(self, alpha: float, seeds: int | None = None) -> float:
        """Return half the width of the confidence interval at the level `alpha`.

        With `seeds`, return what it would be if so many seeds had been run.

        The variance has two parts: that of the seeds' means, and what the choice of test samples adds to all seeds
        alike. Each part has its own t quantile (Banerjee, 1960), since Satterthwaite's pooled one gives too narrow an
        interval with few seeds. With one seed, only the samples' part is known.
        """
        seeds = seeds or self.seeds
        cells = self.seeds * self.blocks

        def widened(square: float, freedom: int) -> float:
            """Multiply a mean square by the squared t quantile, `stdtrit`, for its degrees of `freedom`."""
            return square * float(stdtrit(freedom, 1 - alpha / 2)) ** 2 if freedom else 0.0

        if self.seeds == 1:
            return math.sqrt(widened(self.between_blocks, self.blocks - 1) / cells) if self.blocks > 1 else math.inf
        # Seeds that agree by chance must not narrow the interval, so their part is at least the residual.
        least_seed_part = widened(self.residual, (seeds - 1) * (self.blocks - 1))
        # The blocks' mean square includes the residual, so only what exceeds that is due to the samples.
        sample_part = widened(max(self.between_blocks - self.residual, 0), self.blocks - 1) / cells
        seed_part = max(widened(self.between_seeds, seeds - 1), least_seed_part) / (seeds * self.blocks)
        return math.sqrt(seed_part + sample_part)

    def is_real(self, alpha: float, seeds: int | None = None) -> bool:
        """Tell whether the difference is significant at the level `alpha`."""
        return abs(self.mean) > self.margin(alpha, seeds)

    def more_seeds(self, alpha: float) -> int | None:
        """Return about how many more seeds would make this difference significant.

        Return None if no number up to `_MOST_SEEDS` would, or if there is only one seed to judge by.
        """
        if self.seeds > 1:
            # Try 60 numbers of seeds, evenly spaced on a logarithmic scale.
            counts: Iterable[int] = map(math.ceil, np.geomspace(self.seeds + 1, _MOST_SEEDS, 60))
            for count in counts:
                if self.is_real(alpha, count):
                    return count - self.seeds
        return None


def difference_of(table: NDArray[np.float64]) -> Difference:
    """Analyse the variance of `table`: one method's scores less the other's, as [seeds, blocks of samples]."""
    seeds, blocks = table.shape
    mean = table.mean()
    seed_effects = table.mean(1, keepdims=True) - mean
    block_effects = table.mean(0) - mean
    residuals = table - mean - seed_effects - block_effects
    # Each mean square is a sum of squares over its degrees of freedom. With one row or column, `max` avoids 0 / 0.
    return Difference(
        float(mean),
        seeds,
        blocks,
        between_seeds=float(blocks * (seed_effects**2).sum() / max(seeds - 1, 1)),
        between_blocks=float(seeds * (block_effects**2).sum() / max(blocks - 1, 1)),
        residual=float((residuals**2).sum() / max((seeds - 1) * (blocks - 1), 1)),
    )
