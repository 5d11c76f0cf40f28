"""Noticing a model that has nothing to do with its data, before hours are spent on it."""

import torch
from torch import Tensor, nn

from paring.errors import ParingError, warn
from paring.graph.calls import call, copy_of, evaluating
from paring.graph.spool import Spool
from paring.run.context import RunContext
from paring.scoring.pairs import paired_drop
from paring.scoring.scorer import Outputs, evaluate

_SAMPLES = 1000  # how many validation samples the check scores
_COMPARED_SAMPLES = 256  # on how many the normalisations are compared
_USUAL_NORMALISATIONS = ((0.5, 0.5), (0.0, 1.0))  # as (mean, std): pixels from -1 to 1, and from 0 to 1
_SURE_ERRORS = 3  # a gain counts as no accident if it is this many standard errors
AT_CHANCE = 0.15
"""A model counts as no better than chance if its `Scorer.skill` is below this.

The skill is 0 for outputs that ignore the input, and 1 for outputs with no mistake.
"""


def _require_likeliest_normalisation(run: RunContext, model: nn.Module) -> None:
    """Refuse weights that score clearly better if their images are normalised in another usual way.

    A file of weights does not say how its images were normalised. Unless the user has said so, Paring has assumed it.
    """
    settings = run.config.data
    steps = run.data.preprocessing
    is_assumed = run.config.weights and "mean" in steps and not (settings.mean or settings.std)
    if not is_assumed:
        return
    scorer = run.scorer()
    batches = Spool(run.data.validation_sample(_COMPARED_SAMPLES))
    targets = Spool(target for _, target in batches)
    assumed_mean, assumed_std = (torch.tensor(steps[key]).view(-1, 1, 1) for key in ("mean", "std"))

    def outputs_with(mean: Tensor | float, std: Tensor | float) -> Outputs:
        pixels = (images * assumed_std + assumed_mean for images, _ in batches)  # from 0 to 1
        with evaluating(model):
            return Spool(call(model, (x - mean) / std) for x in pixels)

    as_assumed = outputs_with(assumed_mean, assumed_std)
    gains = {}
    for mean, std in _USUAL_NORMALISATIONS:
        drop = paired_drop(scorer, as_assumed, outputs_with(mean, std), targets)
        if drop["drop"] > _SURE_ERRORS * drop["drop_error"]:
            gains[mean, std] = drop["drop"]
    if not gains:
        return
    mean, std = max(gains, key=gains.__getitem__)
    means, stds = (",".join([str(value)] * len(steps["mean"])) for value in (mean, std))
    raise ParingError(
        f"these weights seem to be for images that are normalised otherwise. Their {scorer.metric.title} is "
        f"{scorer.metric.shown_points(gains[mean, std])} points better with data.mean=[{means}] data.std=[{stds}] than "
        f"with the assumed {steps['mean']} and {steps['std']}. Set those two keys to what the training used"
    )


def check_given_weights(run: RunContext, model: nn.Module) -> None:
    """Warn if the weights score at chance on validation data, or make a systematic mistake.

    Raise if they are clearly for images that are normalised otherwise.
    """
    # `by_blocks` marks a language model, whose outputs are too large to hold in memory.
    # Under teacher forcing, the dense model is given its own texts, which say nothing of its worth.
    if "val" in run.data.unlabelled or run.task.by_blocks or run.task.teacher_forced:
        return
    scorer = run.scorer()
    model = copy_of(model)
    run.place(model)  # moves it to the run's device
    _require_likeliest_normalisation(run, model)
    with evaluating(model):
        # A `Spool` is a sequence that moves its tensors to disk once they take much memory.
        pairs = Spool((call(model, x), target) for x, target in run.data.validation_sample(_SAMPLES))
    outputs = Spool(output for output, _ in pairs)
    targets = Spool(target for _, target in pairs)
    at_chance = scorer.skill(outputs, targets) < AT_CHANCE
    # `mistake` is a sentence that describes the systematic mistake, or is empty if there is none.
    mistake, causes = scorer.likely_mistakes(outputs, targets)
    if not (at_chance or mistake):
        return
    if "tokenizer" not in run.data.preprocessing:  # the inputs are not texts
        causes.append(
            "the input is scaled otherwise (data.mean and data.std are for pixels from 0 to 1; see data.image_size too)"
        )
    causes.append("the weights are of an untrained model, or for other data")
    metric = scorer.metric
    score = metric.shown(evaluate(scorer, outputs, targets)[metric.name], digits=1)
    samples = sum(map(len, targets))
    verdict = "no better than chance" if at_chance else "far less than it could be"
    warn(
        f"the starting weights' {metric.title} is {score} on {samples} validation samples, {verdict}. "
        f"{mistake}Likely causes: {'; '.join(causes)}."
    )
