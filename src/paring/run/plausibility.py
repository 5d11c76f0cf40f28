"""Noticing a model that has nothing to do with its data, before hours are spent on it."""

from torch import nn

from paring.data.batches import Data
from paring.errors import warn
from paring.graph.calls import call, evaluating
from paring.graph.spool import Spool
from paring.scoring.scorer import Scorer, evaluate

_SAMPLES = 1000
AT_CHANCE = 0.15
"""The `Scorer.skill` below which a model counts as no better than chance."""


def check_given_weights(model: nn.Module, data: Data, scorer: Scorer) -> None:
    """Warn if the weights score at chance on validation data, or make a systematic mistake."""
    with evaluating(model):
        pairs = Spool((call(model, x), target) for x, target in data.validation_sample(_SAMPLES))
    outputs = Spool(output for output, _ in pairs)
    targets = Spool(target for _, target in pairs)
    at_chance = scorer.skill(outputs, targets) < AT_CHANCE
    mistake, causes = scorer.likely_mistakes(outputs, targets)
    if not (at_chance or mistake):
        return
    if "tokenizer" not in data.preprocessing:
        causes.append(
            "the input is scaled otherwise (data.mean and data.std are for pixels from 0 to 1; see data.image_size too)"
        )
    causes.append("the weights are of an untrained model, or for other data")
    scores = evaluate(scorer, outputs, targets)
    samples = sum(map(len, targets))
    score = (
        f"{scorer.metric.title} is {scorer.metric.shown(scores[scorer.metric.name], 1)} on {samples} validation samples"
    )
    level = "no better than chance" if at_chance else "far less than it could be"
    warn(f"the starting weights' {score}, {level}. {mistake}Likely causes: {'; '.join(causes)}.")
