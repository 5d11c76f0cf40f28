"""Choosing the blocks to remove from a model that is compressed block by block."""

import fnmatch

from torch import Tensor

from paring.algorithms.greedy import least_harmful
from paring.calibration.blockwise.block_fit import Work
from paring.calibration.blockwise.depth import SkippedBlocks
from paring.callbacks.context import Context
from paring.config.schema import Config, PluginConfig
from paring.errors import ParingError, name_some
from paring.graph.blocks import Stack, macs_of
from paring.targets.weights.backend import WeightsBackend


def _removed(settings: PluginConfig, stack: Stack, windows: Tensor, context: Context) -> list[int]:
    """Choose the blocks whose loss changes the predictions least. The first block stays, since much rests on it."""
    if "plan_blocks" not in context.findings:
        sizes = {index: float(macs_of(block)) for index, block in enumerate(stack.blocks)}
        total = macs_of(stack.model)
        names = [f"{stack.path}.{index}" for index in sizes]
        for glob in (glob for glob in settings.exclude if not fnmatch.filter(names, glob)):
            raise ParingError(f"shrink.exclude: {glob!r} matches no block. The blocks are: {name_some(names)}")
        free = [i for i in sizes if i and not any(fnmatch.fnmatchcase(names[i], glob) for glob in settings.exclude)]
        savings = {index: 1.0 if settings.count else sizes[index] / total for index in free}
        if (wanted := settings.count or 1 - settings.macs) > sum(savings.values()):
            raise ParingError(f"shrink=blocks cannot remove so much: only {len(free)} of the blocks may go")
        found = least_harmful(savings, SkippedBlocks(stack, windows, context.scratch), wanted)
        context.report("plan_blocks", {"unit": "divergence", "layers": {names[i]: kl for i, kl in found.items()}})
    return sorted(int(name.rpartition(".")[2]) for name in context.findings["plan_blocks"]["layers"])


def plan_removal(config: Config, backend: WeightsBackend, work: Work, context: Context) -> None:
    """Add the blocks that are left out to `work`."""
    windows = backend.language.windows["val"][: config.sensitivity.samples]
    work.removed = _removed(config.shrink, backend.stack, windows, context)
    work.refits_gaps = config.shrink.refit
