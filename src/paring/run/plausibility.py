"""Noticing a model that has nothing to do with its data, before hours are spent on it."""

import warnings

from torch import nn

from paring.data.batches import Data
from paring.errors import ParingWarning
from paring.graph.calls import call, evaluating
from paring.graph.spool import Spool
from paring.scoring.scorer import Scorer, evaluate

_SAMPLES = 1000
AT_CHANCE = 0.15
"""On the scale of `Scorer.skill`."""


def check_given_weights(model: nn.Module, data: Data, task: Scorer) -> None:
    """Warn if they score at chance on validation data, or make a steady mistake."""
    with evaluating(model):
        pairs = Spool((call(model, x), target) for x, target in data.validation_sample(_SAMPLES))
    outputs, targets = (Spool(pair[side] for pair in pairs) for side in (0, 1))
    blind, (mistake, causes) = task.skill(outputs, targets) < AT_CHANCE, task.likely_mistakes(outputs, targets)
    if not (blind or mistake):
        return
    if "tokenizer" not in data.preprocessing:
        causes.append(
            "the input is scaled otherwise (data.mean and data.std are for pixels from 0 to 1; see data.image_size too)"
        )
    causes.append("the weights are of an untrained model, or for other data")
    scores, samples = evaluate(task, outputs, targets), sum(map(len, targets))
    score = f"{task.metric.title} is {task.metric.shown(scores[task.metric.name], 1)} on {samples} validation samples"
    level = "no better than chance" if blind else "far less than it could be"
    message = f"the starting weights' {score}, {level}. {mistake}Likely causes: {'; '.join(causes)}."
    warnings.warn(message, ParingWarning, stacklevel=1)
