"""What a score is called, which way is better, and how it is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paring.errors import ParingError

_TITLES = {
    "top5": "top-5 accuracy",
    "f1": "F1",
    "miou": "mean IoU",
    "map": "mAP",
    "top_class": "same top class",
    "cosine": "cosine to dense",
    "signal": "share of the signal",
    "map50": "mAP at IoU 0.5",
    "neighbours": "neighbours kept",
    "rank": "rank agreement",
    "entity_f1": "entity F1",
    "micro_f1": "micro F1",
    "macro_f1": "macro F1",
    "auc": "ROC AUC",
    "iou": "IoU",
    "mae": "MAE",
    "rmse": "RMSE",
    "psnr": "PSNR",
    "wer": "WER",
    "chrf": "chrF",
}


@dataclass(frozen=True)
class Metric:
    """Names a score, and compares and formats its values. Differences between scores are counted in points."""

    name: str
    higher_is_better: bool
    points: float = 100.0
    """How many points make one unit of the score. It is 100 for a share, which is counted in percentage points."""

    @property
    def is_share(self) -> bool:
        """Tell whether the score is a fraction of 1, such as an accuracy, and so is shown in percent."""
        return self.points == 100

    @property
    def title(self) -> str:
        return _TITLES.get(self.name, self.name.replace("_", " "))

    @property
    def heading(self) -> str:
        """Return the title with a capital first letter, unless it begins with "mAP" or "chrF"."""
        return self.title if self.name.startswith(("map", "chrf")) else self.title[:1].upper() + self.title[1:]

    @property
    def sign(self) -> int:
        """Return the factor, 1 or -1, that turns a score into one for which higher is better."""
        return 1 if self.higher_is_better else -1

    def lost(self, dense: float, other: float) -> float:
        """Return the points by which `other` is worse than `dense`."""
        return self.points * (dense - other) * self.sign

    def usual_tolerance(self, dense: float) -> float:
        """Return the default tolerance in points, given the `dense` model's score.

        The tolerance is how much of the score a compressed model may lose. It is one point for a share. For any other
        metric it is 2% of the dense score, rounded to two digits, since the unit may be anything.
        """
        if self.name == "divergence":  # the dense model's divergence from itself is zero, so 2% of it is no use
            return 0.02
        return 1.0 if self.is_share else float(f"{0.02 * self.points * abs(dense):.2g}")

    def worse_by(self, score: float, points: float) -> float:
        """Return the score that is so many points worse than this one."""
        return score - self.sign * points / self.points

    def shown(self, score: float, digits: int = 2) -> str:
        """Format a share as a percentage with `digits` decimals, and another score with `digits` + 2 figures."""
        return f"{score:.{digits}%}" if self.is_share else f"{score:.{digits + 2}g}"

    def shown_points(self, points: float, sign: str = "") -> str:
        """Format a number of points. With `sign="+"`, a positive one gets its sign too."""
        # The option "z" writes a negative number that rounds to zero without its minus.
        return f"{points:{sign}z.2f}" if self.is_share else f"{points:{sign}z.3g}"

    def stored(self) -> dict[str, Any]:
        """Return the metric as a record stores it, for `metric_in` to read."""
        points = {} if self.is_share else {"points": self.points}
        return {"name": self.name, "higher_is_better": self.higher_is_better, **points}


ACCURACY = Metric("accuracy", higher_is_better=True)


def metric_in(record: Mapping[str, Any] | None) -> Metric:
    """Return the metric of a summary, a sensitivity table or a search. One that names none uses accuracy."""
    stored = (record or {}).get("metric")
    if stored is None:
        return ACCURACY
    try:
        return Metric(str(stored["name"]), bool(stored["higher_is_better"]), float(stored.get("points", 100)))
    except (KeyError, TypeError, ValueError):
        raise ParingError(f"metric is {stored!r}, but must hold a name and higher_is_better") from None
