"""The task that a config, or an exported file's metadata, describes."""

from collections.abc import Mapping, Sequence
from typing import Any

from paring.errors import ParingError, not_among
from paring.tasks.causal_lm.task import LanguageTask
from paring.tasks.classification.task import ClassificationTask
from paring.tasks.task import Task
from paring.user_code import instantiate

_METRICS = {
    "classification": ("accuracy", "top5", "f1", "balanced_accuracy"),
    "segmentation": ("miou",),
    "regression": ("rmse", "mae", "psnr"),
    "causal_lm": ("perplexity",),
}
_NEEDED = ("metric", "require_fit", "loss", "statistics", "scores", "comparison", "ignored", "skill", "suspicions")


def build_task(settings: Mapping[str, Any], classes: Sequence[str], label_smoothing: float = 0.0) -> Task:
    """`settings` have a `kind` other than auto. torchmetrics is loaded only for the tasks that use it."""
    if (kind := settings["kind"]) == "custom":
        given = {key: value for key, value in settings.items() if key != "kind"}
        task: Task = instantiate(given, "task", classes=list(classes), num_classes=len(classes))
        if not all(hasattr(task, name) for name in _NEEDED):
            raise ParingError(f"task._target_ gave a {type(task).__name__}; return paring.CustomTask(loss, metric)")
        return task
    if kind not in _METRICS:
        raise ParingError(f"the task {kind!r} is not one that this version of Paring has")
    if (name := settings.get("metric") or _METRICS[kind][0]) not in _METRICS[kind]:
        raise ParingError(not_among(f"task.metric={name} is not a metric for {kind}", name, _METRICS[kind]))
    if kind == "regression":
        from paring.tasks.regression.task import RegressionTask

        return RegressionTask(name, settings.get("peak") or 1.0)
    if kind == "causal_lm":
        return LanguageTask((), label_smoothing)
    if kind == "segmentation":
        from paring.tasks.segmentation.task import SegmentationTask

        return SegmentationTask(classes, label_smoothing)
    if name == "accuracy":
        return ClassificationTask(classes, label_smoothing, multi_label=bool(settings.get("multi_label")))
    from paring.tasks.classification.metrics import MeasuredClassification

    return MeasuredClassification(classes, label_smoothing, name, multi_label=bool(settings.get("multi_label")))
