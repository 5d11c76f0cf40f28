"""Choosing the transformer blocks to remove from a language model that is compressed block by block.

A `Stack` is such a model, taken apart into its blocks and the rest. A window is a stretch of text, as token ids.
"""

import fnmatch

from torch import Tensor

from paring.algorithms.greedy import least_harmful
from paring.calibration.blockwise.depth import divergence_without
from paring.calibration.blockwise.work import Work
from paring.callbacks.context import Context
from paring.config.schema import Config, PluginConfig
from paring.errors import ParingError, name_some
from paring.graph.blocks import Stack, macs_of
from paring.records.summaries import Figures
from paring.targets.weights.backend import WeightsBackend


def _choose_blocks(settings: PluginConfig, stack: Stack, windows: Tensor, context: Context) -> Figures:
    """Return the blocks whose removal changes the predictions least.

    Each block's name comes with the divergence from the dense model's predictions on the text in `windows`, once that
    block and those chosen before it are gone. The model's first block always stays, since much depends on it.
    """
    names = [f"{stack.path}.{index}" for index in stack.numbers]  # such as `model.layers.3`
    staying = names[:1]
    for glob in settings.exclude:
        excluded = fnmatch.filter(names, glob)
        if not excluded:
            raise ParingError(f"shrink.exclude: {glob!r} matches no block. The blocks are: {name_some(names)}")
        staying += excluded
    total_macs = macs_of(stack.model)
    # With `count` as the goal each block saves 1, and otherwise it saves its share of the MACs.
    savings = {
        index: 1.0 if settings.count else macs_of(block) / total_macs
        for index, block in enumerate(stack.blocks)
        if names[index] not in staying
    }
    wanted = settings.count or 1 - settings.macs  # `macs` is the share that should remain
    if wanted > sum(savings.values()):
        raise ParingError(f"shrink=blocks cannot remove so much: only {len(savings)} of the blocks may go")
    # This greedily picks blocks until their savings reach `wanted`. `divergence_without` returns the function that
    # measures the harm of leaving some blocks out.
    chosen = least_harmful(savings, divergence_without(stack, windows, context.scratch), wanted)
    return {names[index]: divergence for index, divergence in chosen.items()}


def plan_removal(config: Config, backend: WeightsBackend, work: Work, context: Context) -> None:
    """Note the numbers of the blocks to leave out in `work`, which lists what is to be done to the model.

    The choice is reported, which stores it in `context.findings`. If the run has made it already, it is used again.
    """
    if "plan_blocks" not in context.findings:
        windows = backend.language.windows["val"][: config.sensitivity.samples]
        chosen = _choose_blocks(config.shrink, backend.stack, windows, context)
        context.report("plan_blocks", {"unit": "divergence", "layers": chosen})
    # A block's number is the end of its name.
    work.removed = sorted(int(name.rpartition(".")[2]) for name in context.findings["plan_blocks"]["layers"])
    work.refits_gaps = config.shrink.refit  # whether a block is refitted to make up for the removed ones after it
