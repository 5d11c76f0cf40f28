"""Noticing a model that has nothing to do with its data, before hours are spent on it."""

from torch import nn

from paring.errors import warn
from paring.graph.calls import call, copy_of, evaluating
from paring.graph.spool import Spool
from paring.run.context import RunContext
from paring.scoring.scorer import evaluate

_SAMPLES = 1000  # how many validation samples the check scores
AT_CHANCE = 0.15
"""A model counts as no better than chance if its `Scorer.skill` is below this.

The skill is 0 for outputs that ignore the input, and 1 for outputs with no mistake.
"""


def check_given_weights(run: RunContext, model: nn.Module) -> None:
    """Warn if the weights score at chance on validation data, or make a systematic mistake."""
    # `by_blocks` marks a language model, whose outputs are too large to hold in memory.
    # Under teacher forcing, the dense model is given its own texts, which say nothing of its worth.
    if "val" in run.data.unlabelled or run.task.by_blocks or run.task.teacher_forced:
        return
    scorer = run.scorer()
    model = copy_of(model)
    run.place(model)  # moves it to the run's device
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
