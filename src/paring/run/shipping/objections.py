"""The reasons for which a correct file is still not worth shipping."""

import warnings

from paring.errors import ParingWarning
from paring.records.metrics import metric_in
from paring.records.summaries import Summary, is_faster, shipped_bytes
from paring.run.plausibility import AT_CHANCE

_SMALLER = 0.95
_MOST_POINTS, _MOST_KL = 3, 0.1  # that int8 may cost; a good file loses under a point, at a KL of 0.02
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


def _far_off(summary: Summary, has_labels: bool) -> str | None:
    """Return what the file has lost, if that is far more than 8-bit rounding need cost."""
    exported, metric = summary["exported"], metric_in(summary)
    is_sure = exported.get("drop_low", 0) > 0
    if has_labels and metric.is_share and is_sure and exported["drop"] >= _MOST_POINTS:
        return f"{exported['drop']:.1f} points"
    if metric.name in ("accuracy", "top_class") and exported["divergence"] > _MOST_KL:
        return f"a KL of {exported['divergence']:.2f} from the dense model"
    return None


def _is_plain_int8(summary: Summary) -> bool:
    """Return whether rounding to 7 or 8 bits, with no training, is all that was done."""
    config = summary["config"]
    widths = {row[key] for row in summary["layers"] for key in ("weight_bits", "activation_bits")}
    is_cut = config["start"] or any(config[group]["kind"] != "none" for group in ("resize", "shrink", "prune"))
    return config["quant"]["kind"] == "ptq" and not is_cut and min(widths, default=32) >= 7


def reasons_not_to_ship(summary: Summary, skills: tuple[float, float] | None, *, has_labels: bool = True) -> list[str]:
    """`skills` are the dense model's and the file's on the test split. Each objection is a warning too.

    Without `has_labels` the dense model's answers are the truth, so a changed answer is not always a lost point.
    """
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
    elif (loss := _far_off(summary, has_labels)) and _is_plain_int8(summary):
        advice = "try quant=qat, or a lower quant.max_divergence"
        if not summary["config"]["quant"].get("mixed") or summary["config"]["quant"]["float_layers"] is not None:
            advice = "leave the widths and quant.float_layers unset, so that Paring chooses them, or try quant=qat"
        found.append(f"8-bit quantization alone has cost {loss}; {advice}")
    changed = summary["coverage"]["compressed"] or summary["compressed"]["macs"] != dense["macs"]
    no_smaller = shipped_bytes(summary) > _SMALLER * dense["bytes"]
    if changed and no_smaller and is_faster(exported) is False:
        found.append("the file is slower than the dense one, and no smaller")
    for objection in found:
        warnings.warn(objection, ParingWarning, stacklevel=1)
    return found
