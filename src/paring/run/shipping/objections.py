"""The reasons for which a correct file is still not worth shipping."""

from paring.errors import warn
from paring.records.metrics import metric_in
from paring.records.summaries import Summary, is_faster, shipped_bytes
from paring.run.plausibility import AT_CHANCE

_SMALLER = 0.95  # of the dense file's bytes, up to which a file counts as smaller
_MOST_POINTS = 3  # that int8 may cost; a good file loses under a point
_MOST_KL = 0.1  # from the dense model, that int8 may cost; a good file has 0.02
_ERROR_GROWTH = 4  # times the dense model's, for an error whose chance level is unknown
Skills = tuple[float, float]
"""How far above chance the dense model and the file are."""


def _lost_most(summary: Summary, skills: Skills | None) -> bool:
    """Return whether the file has lost over half of the dense model's score or skill, or multiplied its error."""
    metric = metric_in(summary)
    dense = summary["dense"].get("score")
    exported = summary["exported"].get("score")
    if dense is None or exported is None:
        return summary["exported"]["dense_agreement"] < 0.5
    if metric.higher_is_better and dense > 0 and exported < dense / 2:
        return True
    if skills is None or skills == (1.0, 1.0):  # the chance level is unknown
        dense_error = -metric.sign * dense
        return dense_error > 0 and -metric.sign * exported > _ERROR_GROWTH * dense_error
    return skills[1] < skills[0] / 2


def _excess_loss(summary: Summary, has_labels: bool) -> str | None:
    """Return what the file has lost, if that is far more than 8-bit rounding need cost."""
    exported = summary["exported"]
    metric = metric_in(summary)
    is_significant = exported.get("drop_low", 0) > 0
    if has_labels and metric.is_share and is_significant and exported["drop"] >= _MOST_POINTS:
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


def _fault_in_score(summary: Summary, skills: Skills | None, has_labels: bool) -> str | None:
    """Return the gravest reason for which the file's score is not good enough, if there is one."""
    metric = metric_in(summary)
    dense, exported = summary["dense"], summary["exported"]
    if skills is not None and skills[0] < AT_CHANCE:
        return f"the dense baseline scores no better than chance ({metric.title} {metric.shown(dense['score'])})"
    if _lost_most(summary, skills):
        if "score" in exported:
            figures = f"{metric.title} {metric.shown(dense['score'])} to {metric.shown(exported['score'])}"
        else:
            figures = f"it agrees with the dense model on {exported['dense_agreement']:.0%} of the samples"
        chance = ", and is no better than chance" if skills is not None and skills[1] < AT_CHANCE else ""
        return f"the file has lost most of its score ({figures}){chance}"
    loss = _excess_loss(summary, has_labels)
    if not (loss and _is_plain_int8(summary)):
        return None
    quant = summary["config"]["quant"]
    if quant.get("mixed") and quant["float_layers"] is None:
        advice = "try quant=qat, or a lower quant.max_divergence"
    else:
        advice = "leave the widths and quant.float_layers unset, so that Paring chooses them, or try quant=qat"
    return f"8-bit quantization alone has cost {loss}; {advice}"


def reasons_not_to_ship(summary: Summary, skills: Skills | None, *, has_labels: bool = True) -> list[str]:
    """Return the reasons for which the file is not worth shipping, and warn of each.

    `skills` are the dense model's and the file's on the test split. Without `has_labels` the dense model's answers are
    the truth, so a changed answer is not always a lost point.
    """
    fault = _fault_in_score(summary, skills, has_labels)
    found = [fault] if fault else []
    dense = summary["dense"]
    changed = summary["coverage"]["compressed"] or summary["compressed"]["macs"] != dense["macs"]
    no_smaller = shipped_bytes(summary) > _SMALLER * dense["bytes"]
    if changed and no_smaller and is_faster(summary["exported"]) is False:
        found.append("the file is slower than the dense one, and no smaller")
    for reason in found:
        warn(reason)
    return found
