"""The reasons for which an exported model file is not worth shipping, even though it computes what it should.

A run's summary has the uncompressed model's figures under "dense", and the file's under "exported". A loss of score is
counted in points, which are percentage points if the metric is a share such as accuracy.
"""

from paring.errors import warn
from paring.records.metrics import metric_in
from paring.records.summaries import Summary, is_faster, shipped_bytes
from paring.run.plausibility import AT_CHANCE

_SMALLER_SHARE = 0.95  # a file counts as smaller if it has at most this share of the dense file's bytes
_MOST_POINTS = 3  # int8 alone should cost fewer points than this; a good file loses under one
_MOST_KL = 0.1  # int8 alone should cause no more KL divergence from the dense model than this; a good file has 0.02
_ERROR_GROWTH = 4  # where the chance level is unknown, an error may grow to so many times the dense model's
Skills = tuple[float, float]
"""How far above chance the dense model and the file score, in that order, from 0 at chance to 1 at best."""
UNKNOWN_SKILLS = (1.0, 1.0)  # what scorers give if they do not know the chance level


def _lost_most(summary: Summary, skills: Skills) -> bool:
    """Return whether the file has lost over half of the dense model's score or skill, or multiplied its error."""
    metric = metric_in(summary)
    dense = summary["dense"].get("score")
    exported = summary["exported"].get("score")
    if dense is None or exported is None:
        # Without scores, go by the share of the samples on which the file answers as the dense model does.
        return summary["exported"]["dense_agreement"] < 0.5
    if metric.higher_is_better and dense > 0 and exported < dense / 2:
        return True
    if skills == UNKNOWN_SKILLS:
        # This test is for an error such as the MAE, where lower is better and `metric.sign` is -1. For a score such as
        # accuracy, `dense_error` comes out negative, and the test is false.
        dense_error = -metric.sign * dense
        return dense_error > 0 and -metric.sign * exported > _ERROR_GROWTH * dense_error
    dense_skill, file_skill = skills
    return file_skill < dense_skill / 2


def _fault_of_int8(summary: Summary, has_labels: bool) -> str | None:
    """Say what the file has lost, if rounding to 7 or 8 bits is all that was done and it should cost far less."""
    exported = summary["exported"]
    metric = metric_in(summary)
    # "drop" is the points that the file has lost, and "drop_low" is the lower end of its confidence interval.
    is_significant = exported.get("drop_low", 0) > 0
    if has_labels and metric.is_share and is_significant and exported["drop"] >= _MOST_POINTS:
        loss = f"{exported['drop']:.1f} points"
    elif metric.name in ("accuracy", "top_class") and exported["divergence"] > _MOST_KL:
        loss = f"a KL of {exported['divergence']:.2f} from the dense model"
    else:
        return None
    config = summary["config"]
    quant = config["quant"]
    # A run with a `start` goes on from an earlier run's model, which may have been compressed in other ways.
    has_other_changes = config["start"] or any(
        config[group]["kind"] != "none" for group in ("resize", "shrink", "prune")
    )
    has_fewer_bits = any(row["weight_bits"] < 7 or row["activation_bits"] < 7 for row in summary["layers"])
    if quant["kind"] != "ptq" or has_other_changes or has_fewer_bits:
        return None
    # If Paring chose the layers to keep in float already, it is no use advising that.
    if quant.get("mixed") and quant["float_layers"] is None:
        advice = "try quant=qat, or a lower quant.max_divergence"
    else:
        advice = "leave the widths and quant.float_layers unset, so that Paring chooses them, or try quant=qat"
    return f"8-bit quantization alone has cost {loss}; {advice}"


def _fault_in_score(summary: Summary, skills: Skills, has_labels: bool) -> str | None:
    """Return the gravest reason for which the file's score is not good enough, if there is one."""
    metric = metric_in(summary)
    dense = summary["dense"]
    exported = summary["exported"]
    dense_skill, file_skill = skills
    if dense_skill < AT_CHANCE:  # a skill below this is taken for guessing
        # The dense model never diverges from itself, so that score would show nothing.
        score = "" if metric.name == "divergence" else f" ({metric.title} {metric.shown(dense['score'])})"
        return f"the dense baseline scores no better than chance{score}"
    if _lost_most(summary, skills):
        if "score" in exported:
            figures = f"{metric.title} {metric.shown(dense['score'])} to {metric.shown(exported['score'])}"
        else:
            figures = f"it agrees with the dense model on {exported['dense_agreement']:.0%} of the samples"
        chance = ", and is no better than chance" if file_skill < AT_CHANCE else ""
        return f"the file has lost most of its score ({figures}){chance}"
    return _fault_of_int8(summary, has_labels)


def reasons_not_to_ship(summary: Summary, skills: Skills, *, has_labels: bool = True) -> list[str]:
    """Return the reasons for which the file is not worth shipping, and warn of each.

    `skills` are the dense model's and the file's on the test split. Without `has_labels`, the file is scored against
    the dense model's answers. An answer that differs from those need not be wrong, so a small drop is no fault then.
    """
    fault = _fault_in_score(summary, skills, has_labels)
    reasons = [fault] if fault else []
    dense = summary["dense"]
    # The model has changed if some layer is compressed, or if it needs another number of multiply-accumulates.
    changed = summary["coverage"]["compressed"] or summary["compressed"]["macs"] != dense["macs"]
    no_smaller = shipped_bytes(summary) > _SMALLER_SHARE * dense["bytes"]
    if changed and no_smaller and is_faster(summary["exported"]) is False:  # None: the timing cannot tell
        reasons.append("the file is slower than the dense one, and no smaller")
    for reason in reasons:
        warn(reason)
    return reasons
