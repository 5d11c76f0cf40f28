"""Noticing a model that has nothing to do with its data, before hours are spent on it."""

import warnings
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from paring.data.batches import Data, first_samples
from paring.errors import ParingWarning, name_some
from paring.export.verification import predictions
from paring.graph.calls import call, evaluating

_SAMPLES = 1000
AT_CHANCE = 0.15
"""On the scale of `skill`."""


def skill(predicted: Tensor, labels: Tensor) -> float:
    """Cohen's kappa: 0 for guesses that ignore the input, however uneven the classes are, and 1 for no mistake."""
    guesses, truths = Counter(predicted.tolist()), Counter(labels.tolist())
    chance = sum(count * truths[label] for label, count in guesses.items()) / len(labels) ** 2
    accuracy = float((predicted == labels).double().mean())
    return (accuracy - chance) / (1 - chance) if chance < 1 else 1.0


def _swaps(predicted: Tensor, labels: Tensor, classes: Sequence[str]) -> list[str]:
    """The classes that are steadily taken for one other class, which itself is not predicted for its own images."""
    pairs, totals = Counter(zip(labels.tolist(), predicted.tolist(), strict=True)), Counter(labels.tolist())
    return [
        f"{classes[label]!r} as output {output}"
        for (label, output), count in pairs.items()
        if label != output and count >= max(0.7 * totals[label], 4) and pairs[output, output] <= 0.3 * totals[output]
    ]


def check_given_weights(model: nn.Module, data: Data) -> None:
    """Warn if they score at chance on validation data, or take some classes for others."""
    with evaluating(model):
        predicted, labels = predictions(lambda x: call(model, x), first_samples(data.evaluation("val"), _SAMPLES))
    swaps = _swaps(predicted, labels, data.classes) if len(predicted.unique()) > 1 else []
    if skill(predicted, labels) >= AT_CHANCE and len(swaps) < 2:
        return
    causes = [
        f"the classes are in another order, or have other names, than in training (here: {name_some(data.classes)}; "
        "data.classes sets the order)",
        "the input is scaled otherwise (data.mean and data.std are for pixels from 0 to 1; see data.image_size too)",
        "the weights are of an untrained model, or for other data",
    ]
    if all(name.isdecimal() for name in data.classes) and data.classes != sorted(data.classes, key=int):
        causes.insert(0, "the folders are numbers that were sorted as text, with 10 before 2")
    seen = f" They steadily predict {name_some(swaps, 3)}." if len(swaps) > 1 else ""
    level = "no better than chance" if skill(predicted, labels) < AT_CHANCE else "far less than they could"
    message = (
        f"the starting weights score {float((predicted == labels).double().mean()):.1%} on {len(labels)} validation "
        f"samples, {level}.{seen} Likely causes: {'; '.join(causes)}."
    )
    warnings.warn(message, ParingWarning, stacklevel=1)
