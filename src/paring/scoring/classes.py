"""Choosing one class for each sample, or for each of its tokens or pixels."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import NothingScoredError, ParingError, name_some, warn
from paring.records.metrics import ACCURACY
from paring.scoring.logits import LEAST_LOG_PROBABILITY, as_logits, labelled_rows, logits_of

# A class counts as steadily taken for another within these bounds.
_LEAST_SHARE_SWAPPED = 0.7  # of its samples, that are predicted as the other class
_FEWEST_SWAPPED = 4
_MOST_SHARE_RIGHT = 0.3  # of the other class's own samples


@dataclass(frozen=True)
class ClassScorer:
    """Trains on the cross-entropy, and scores by accuracy."""

    classes: Sequence[str] = ()
    label_smoothing: float = 0.0
    multi_label: bool = field(default=False, kw_only=True)
    """Each output is a yes or no of its own, with a sigmoid, and not one of several choices."""
    metric = ACCURACY

    def require_fit(self, output: Any) -> None:
        logits, count = logits_of(output), len(self.classes)
        if logits.dim() != 2 or logits.shape[1] < count:
            found = tuple(logits.shape)
            advice = "For a model with one output, set task=binary" if logits[0].numel() == 1 else "Labels count from 0"
            raise ParingError(f"the model must give logits of [batch, {count}], but gives {found}. {advice}.")
        if logits.shape[1] > count:
            warn(f"the model has {logits.shape[1]} outputs for {count} classes", stacklevel=2)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits = logits_of(output)
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits, F.one_hot(target, logits.shape[1]).to(logits))
        if logits.dim() == 2:
            logits = as_logits(logits)
        else:
            logits, target = labelled_rows(logits, target)
        return F.cross_entropy(logits, target, label_smoothing=self.label_smoothing)

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, the number of right answers, and the number of labels."""
        logits, labels = labelled_rows(output, target)
        loss = F.cross_entropy(logits.float(), labels, reduction="sum")
        return torch.stack([loss, (logits.argmax(1) == labels).sum(), loss.new_tensor(len(labels))])

    def scores(self, statistics: Tensor) -> dict[str, float]:
        loss, correct, count = statistics.tolist()
        if not count:
            raise NothingScoredError("the data has no position with a label")
        return {"accuracy": correct / count, "loss": loss / count, "count": count}

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        """Compare the top classes, and sum KL(reference || output)."""
        device = logits_of(output).device
        ours, theirs = (
            labelled_rows(side, target)[0].float().to(device).log_softmax(1) for side in (output, reference)
        )
        ours = ours.nan_to_num(LEAST_LOG_PROBABILITY, neginf=LEAST_LOG_PROBABILITY)
        theirs = theirs.clamp_min(-1e30)  # at minus infinity, the divergence would be NaN
        divergence = F.kl_div(ours, theirs, log_target=True, reduction="sum")
        return torch.stack([(ours.argmax(1) == theirs.argmax(1)).sum(), divergence, divergence.new_tensor(len(ours))])

    def ignored(self, target: Tensor) -> Tensor:
        return torch.full_like(target, -1)

    @staticmethod
    def _confusion(outputs: Iterable[Any], targets: Iterable[Tensor]) -> Counter[tuple[int, int]]:
        """Count how often each pair of a label and a prediction occurs."""
        pairs: Counter[tuple[int, int]] = Counter()
        for logits, labels in map(labelled_rows, outputs, targets):
            pairs.update(zip(labels.tolist(), logits.argmax(1).tolist(), strict=True))
        return pairs

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        """Return Cohen's kappa, which uneven classes do not flatter."""
        pairs = self._confusion(outputs, targets)
        truths = Counter(label for label, _ in pairs.elements())
        guesses = Counter(guess for _, guess in pairs.elements())
        chance = sum(count * truths[label] for label, count in guesses.items()) / pairs.total() ** 2
        accuracy = sum(pairs[label, label] for label in truths) / pairs.total()
        return (accuracy - chance) / (1 - chance) if chance < 1 else 1.0

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        """Name the classes that are steadily taken for another one, which is not predicted for its own samples."""
        pairs = self._confusion(outputs, targets)
        names = list(self.classes)
        totals = Counter(label for label, _ in pairs.elements())
        swaps = {}
        for (label, guess), count in pairs.items():
            is_steady = count >= max(_LEAST_SHARE_SWAPPED * totals[label], _FEWEST_SWAPPED)
            if label != guess and is_steady and pairs[guess, guess] <= _MOST_SHARE_RIGHT * totals[guess]:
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


@torch.no_grad()
def predictions(predict: Callable[[Tensor], Tensor], batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the predicted and the true class of each sample."""
    pairs = [(predict(inputs).argmax(1).cpu(), labels) for inputs, labels in batches]
    predicted, true = zip(*pairs, strict=True)
    return torch.cat(predicted), torch.cat(true)
