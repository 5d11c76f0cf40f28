"""Scoring a model that chooses one class for each sample, or for each of its tokens or pixels.

`labelled_rows(output, target)` gives the logits as [positions, classes] and the labels as [positions], for only those
samples, tokens or pixels that have a label. `statistics` are sums over a batch, from whose total `scores` is computed.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingError, name_some, warn
from paring.records.summaries import Figures
from paring.scoring.closeness import agreement
from paring.scoring.logits import LEAST_LOG_PROBABILITY, as_logits, labelled_rows, logits_of
from paring.scoring.scorer import ByClass, Outputs, Scorer, SplitTargets, as_statistics, mean_loss

# Class A counts as steadily mistaken for class B if all three of these hold.
_LEAST_SHARE_SWAPPED = 0.7  # at least this share of A's samples is predicted as B
_FEWEST_SWAPPED = 4  # at least this many of A's samples are predicted as B
_MOST_SHARE_RIGHT = 0.3  # at most this share of B's own samples is predicted as B


def tally(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [3, classes]: how often each class is predicted rightly, is predicted at all, and is the label."""
    guesses = logits.argmax(1)
    counts = [ids.bincount(minlength=logits.shape[1]) for ids in (labels[guesses == labels], guesses, labels)]
    return torch.stack(counts).cpu().double()


def whole_tally(outputs: Outputs, targets: SplitTargets) -> Tensor:
    """Return the `tally` of all these batches together."""
    tallies = (tally(logits, labels) for logits, labels in map(labelled_rows, outputs, targets))
    return reduce(torch.add, tallies)


@dataclass(frozen=True)
class ClassScorer(Scorer):
    """Trains on the cross-entropy, and scores by accuracy."""

    classes: Sequence[str] = ()
    label_smoothing: float = 0.0
    multi_label: bool = field(default=False, kw_only=True)
    """Whether each output is a separate yes or no, with a sigmoid, rather than one choice in a softmax."""
    metric_name = "accuracy"

    def require_fit(self, output: Any) -> None:
        """Refuse an output that has no logit for each class, and warn if it has more logits than classes."""
        logits = logits_of(output)
        count = len(self.classes)
        if logits.dim() != 2 or logits.shape[1] < count:
            shape = tuple(logits.shape)
            advice = "For a model with one output, set task=binary" if logits[0].numel() == 1 else "Labels count from 0"
            raise ParingError(f"the model must give logits of [batch, {count}], but gives {shape}. {advice}.")
        if logits.shape[1] > count:
            warn(f"the model has {logits.shape[1]} outputs for {count} classes", stacklevel=2)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits = logits_of(output)
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits, F.one_hot(target, logits.shape[1]).to(logits))
        if logits.dim() == 2:
            logits = as_logits(logits)  # takes the logarithm if the model ends in a softmax
        else:  # there is a class for each token or pixel
            logits, target = labelled_rows(logits, target)
            if not len(target):
                return 0 * logits.sum()  # a zero that has a gradient
        return F.cross_entropy(logits, target, label_smoothing=self.label_smoothing)

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, the number of right answers, and the number of labels."""
        logits, labels = labelled_rows(output, target)
        loss = F.cross_entropy(logits.float(), labels, reduction="sum")
        return torch.stack([loss, (logits.argmax(1) == labels).sum(), loss.new_tensor(len(labels))])

    def scores(self, statistics: Tensor) -> Figures:
        loss, correct, count = statistics.tolist()
        averaged = mean_loss(as_statistics(loss, count))  # first, since it refuses a count of zero
        return {"accuracy": correct / count, **averaged}

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        """Return how many top classes are the reference's, the summed KL(reference || output), and the count."""
        logits, _ = labelled_rows(output, target)
        reference_logits, _ = labelled_rows(reference, target)
        ours = logits.float().log_softmax(1).nan_to_num(nan=LEAST_LOG_PROBABILITY, neginf=LEAST_LOG_PROBABILITY)
        theirs = reference_logits.to(ours).log_softmax(1).clamp_min(-1e30)  # minus infinity would make the KL NaN
        return agreement(ours, theirs)

    def class_scores(self, outputs: Outputs, targets: Sequence[Tensor]) -> ByClass:
        """Return the accuracy on each class that occurs. It is empty unless each sample has one class."""
        if targets[0].dim() != 1:
            return {}
        right, _, labelled = whole_tally(outputs, targets).tolist()
        return {label: right[label] / count for label, count in enumerate(labelled) if count}

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return Cohen's kappa. Unlike the accuracy, it gives no credit for always guessing a frequent class."""
        right, predicted, labelled = whole_tally(outputs, targets)
        chance = float(predicted @ labelled / labelled.sum() ** 2)  # the accuracy if the predictions were shuffled
        accuracy = float(right.sum() / labelled.sum())
        return (accuracy - chance) / (1 - chance) if chance < 1 else 1.0

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        """Return a sentence on the classes that seem to be swapped, which may be empty, and a list of likely causes.

        A class seems swapped if it is steadily mistaken for another class, which is itself seldom predicted rightly.
        That suggests that the data orders its classes differently from the model. One such class alone is not named.
        """
        if self.likely_causes:  # the subclasses for tokens and pixels list their own causes
            return super().likely_mistakes(outputs, targets)
        confusions: Counter[tuple[int, int]] = Counter()  # by (label, predicted class)
        for logits, labels in map(labelled_rows, outputs, targets):
            confusions.update(zip(labels.tolist(), logits.argmax(1).tolist(), strict=True))
        names = list(self.classes)
        totals = Counter(label for label, _ in confusions.elements())  # the number of samples of each class
        swaps = {}
        for (label, guess), count in confusions.items():
            is_steady = count >= max(_LEAST_SHARE_SWAPPED * totals[label], _FEWEST_SWAPPED)
            if label != guess and is_steady and confusions[guess, guess] <= _MOST_SHARE_RIGHT * totals[guess]:
                swaps[guess] = f"{names[label]!r} as output {guess}"
        causes = [
            f"the classes are in another order, or have other names, than in training (here: {name_some(names)}; "
            "data.classes sets the order)"
        ]
        if all(map(str.isdecimal, names)) and names != sorted(names, key=int):
            causes.insert(0, "the folders are numbers that were sorted as text, with 10 before 2")
        if len(swaps) > 1:
            return f"They steadily predict {name_some(swaps.values(), 3)}. ", causes
        return "", causes


class TallyScorer(ClassScorer):
    """The base of the scorers whose metric is computed from the `tally` of the classes."""

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, the number of labels, and then the tally."""
        logits, labels = labelled_rows(output, target)
        count = len(labels)
        loss = float(F.cross_entropy(logits.float(), labels)) * count if count else 0.0
        return torch.cat([as_statistics(loss, count), tally(logits, labels).flatten()])
