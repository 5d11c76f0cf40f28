"""The reasons for which a correct file is still not worth shipping."""

import warnings

from paring.errors import ParingWarning
from paring.records.metrics import metric_in
from paring.records.summaries import Summary, is_faster, shipped_bytes
from paring.run.plausibility import AT_CHANCE

_SMALLER = 0.95
_ERROR_GROWTH = 4  # times the dense model's, for an error whose chance level is unknown


def _lost_most(summary: Summary, skills: tuple[float, float] | None) -> bool:
    metric, dense, exported = metric_in(summary), summary["dense"].get("score"), summary["exported"].get("score")
    if dense is None or exported is None:
        return summary["exported"]["dense_agreement"] < 0.5
    if metric.higher_is_better and exported < dense / 2 > 0:
        return True
    if skills is None or skills == (1.0, 1.0):
        return -metric.sign * exported > _ERROR_GROWTH * -metric.sign * dense > 0
    return skills[1] < skills[0] / 2


def objections_to(summary: Summary, skills: tuple[float, float] | None) -> list[str]:
    """`skills` are the dense model's and the file's on the test split. Each objection is a warning too."""
    metric, dense, exported, found = metric_in(summary), summary["dense"], summary["exported"], []
    if skills is not None and skills[0] < AT_CHANCE:
        found.append(f"the dense baseline scores no better than chance ({metric.title} {metric.shown(dense['score'])})")
    elif _lost_most(summary, skills):
        if "score" not in exported:
            figures = f"it agrees with the dense model on {exported['dense_agreement']:.0%} of the samples"
        else:
            figures = f"{metric.title} {metric.shown(dense['score'])} to {metric.shown(exported['score'])}"
        chance = ", and is no better than chance" if skills is not None and skills[1] < AT_CHANCE else ""
        found.append(f"the file has lost most of its score ({figures}){chance}")
    changed = summary["coverage"]["compressed"] or summary["compressed"]["macs"] != dense["macs"]
    no_smaller = shipped_bytes(summary) > _SMALLER * dense["bytes"]
    if changed and no_smaller and is_faster(exported) is False:
        found.append("the file is slower than the dense one, and no smaller")
    for objection in found:
        warnings.warn(objection, ParingWarning, stacklevel=1)
    return found
