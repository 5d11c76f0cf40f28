"""Whether two methods differ, from their scores on the same seeds and the same test samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """Holds a mean difference, and the mean squares of its table of seeds by blocks of samples. Both are random."""

    mean: float
    seeds: int
    blocks: int
    between_seeds: float
    between_blocks: float
    residual: float

    def margin(self, alpha: float, seeds: int | None = None) -> float:
        """Return half the width of the interval, as it is or as it would be with so many `seeds`.

        The variance is that of the seeds' means, plus what the choice of samples adds to all seeds alike. Each part
        has its own t quantile (Banerjee, 1960), since Satterthwaite's pooled one covers too seldom with few seeds.
        With one seed only the samples' part is known.
        """
        seeds = seeds or self.seeds
        cells = self.seeds * self.blocks

        def widened(square: float, freedom: int) -> float:
            """Multiply a mean square by the squared t quantile for its degrees of freedom."""
            return square * float(stdtrit(freedom, 1 - alpha / 2)) ** 2 if freedom else 0.0

        if self.seeds == 1:
            return math.sqrt(widened(self.between_blocks, self.blocks - 1) / cells) if self.blocks > 1 else math.inf
        least = widened(self.residual, (seeds - 1) * (self.blocks - 1))  # seeds that agree by chance narrow nothing
        shared = widened(max(self.between_blocks - self.residual, 0), self.blocks - 1) / cells
        return math.sqrt(max(widened(self.between_seeds, seeds - 1), least) / (seeds * self.blocks) + shared)

    def is_real(self, alpha: float, seeds: int | None = None) -> bool:
        """Tell whether the difference is significant at the level `alpha`."""
        return abs(self.mean) > self.margin(alpha, seeds)

    def more_seeds(self, alpha: float) -> int | None:
        """Return about how many more seeds would show a difference of this size, or None if none would."""
        if self.seeds > 1:
            counts: Iterable[int] = map(math.ceil, np.geomspace(self.seeds + 1, _MOST_SEEDS, 60))
            for count in counts:
                if self.is_real(alpha, count):
                    return count - self.seeds
        return None


def difference_of(table: NDArray[np.float64]) -> Difference:
    """Analyse the variance of `table`: one method's scores less the other's, as [seeds, blocks of samples]."""
    seeds, blocks = table.shape
    mean = table.mean()
    rows = table.mean(1, keepdims=True) - mean
    columns = table.mean(0) - mean
    return Difference(
        float(mean),
        seeds,
        blocks,
        float(blocks * (rows**2).sum() / max(seeds - 1, 1)),
        float(seeds * (columns**2).sum() / max(blocks - 1, 1)),
        float(((table - mean - rows - columns) ** 2).sum() / max((seeds - 1) * (blocks - 1), 1)),
    )
