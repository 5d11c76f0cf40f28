"""What the pruning methods do to each layer of a model that is compressed block by block.

Nothing is pruned here. The plan is only written into a `Work`, which is carried out later, one block at a time.
`backend.stack` is the model taken apart into its transformer blocks. A solver refits the weights that pruning keeps.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import DAMPING, Pruning
from paring.calibration.blockwise.selection import chosen
from paring.calibration.blockwise.work import FitSettings, Work
from paring.callbacks.context import Context
from paring.config.schema import BlocksConfig, Config
from paring.errors import ParingError, name_some
from paring.layers.scores import answer_of, positive, rule_for
from paring.targets.weights.backend import WeightsBackend


def full_fit(settings: BlocksConfig) -> FitSettings:
    """Return how Paring's own solvers refit a layer's weights, as the config's `blocks` section sets it.

    The solvers that follow a paper, such as SparseGPT, do not use these settings.
    """
    return FitSettings(
        aimed=settings.aim == "dense", drift=settings.drift, sample_damping=settings.damping, epochs=settings.epochs
    )


def plan_pruning(config: Config, backend: WeightsBackend, work: Work, context: Context) -> None:
    """Add each chosen layer's pruning to `work`. A score that needs the whole model is refused."""
    stack = backend.stack
    settings = config.prune
    rule = rule_for(settings.get("score", "magnitude"))  # the score's function, or None for plain magnitudes
    # A score's function asks for data by its parameters' names. These all need a backward pass of the whole model.
    for need in ("gradient", "fisher", "flow", "movement"):
        if rule and rule.takes(need):
            raise ParingError(f"{rule} needs the {need} of the whole model, and not of a block; set trainer.max_epochs")

    def score(name: str, weight: Tensor, rms: Tensor | None) -> Tensor:
        """Return positive scores for the weight of the layer `name`. `rms` is each input's root mean square."""
        assert rule is not None
        rms = torch.ones_like(weight[:1]) if rms is None else rms
        answer = answer_of(  # calls the score's function, and checks its result
            rule, weight.clone(), name, stack.model.get_submodule(name), step=0, seed=config.seed, input_rms=rms
        )
        return positive(answer.float())  # in the same order, but all above zero

    # Only `prune=obs` corrects the weights that it keeps, and so only it has a solver.
    solver = config.blocks.solver if settings.kind == "obs" else None
    mask_algo = settings.get("mask_algo", "mask_1d")
    if solver == "sparsegpt" and mask_algo != "mask_1d":
        raise ParingError("blocks.solver=sparsegpt needs prune.mask_algo=mask_1d")
    # This N:M pattern applies only if `sparsity` is None.
    n = settings.get("n", 2)
    m = settings.get("m", 4)
    pruning = Pruning(settings.sparsity, n, m, mask_algo, solver, settings.get("iterations", 0))
    names = [  # the layers that are not excluded, and that the target's file can hold pruned
        name
        for name in chosen(stack.model, settings, "prune")
        if backend.prunes_outside_blocks or stack.in_blocks(name)
    ]
    outside = [name for name in names if not stack.in_blocks(name)]
    if outside and (solver or rule):  # without a layer's inputs, any method would just prune by magnitude
        raise ParingError(
            "this pruning needs each layer's inputs, which are not collected outside the blocks, as for "
            f"{name_some(outside)}. List that in prune.exclude, or prune by magnitude"
        )
    work.prunings = {name: replace(pruning, score=partial(score, name) if rule else None) for name in names}
    fit = full_fit(config.blocks) if solver == "admm" else FitSettings()
    work.pruning_fit = replace(fit, damping=settings.damping or DAMPING)
