"""Registers the task of finding objects in images, as boxes. NMS is non-maximum suppression."""

from paring.config.schema import Config
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.task import Task, TaskOptions
from paring.plugins.values import Unit


class DetectionOptions(TaskOptions):
    decode: str | None = option(
        None, doc="`module.function`, from your model's output to boxes in pixels and class scores"
    )
    loss: str | None = option(
        None,
        doc="`module.function` of your model's output and the targets; null: the model's own, or else distillation",
    )
    iou: Unit | None = option(None, doc="The overlap from which NMS removes a box; null: the model's own, or else 0.5")
    truth: Unit = option(0.5, doc="Without labels, the score from which the dense model's boxes count as true")


def _defaults(config: Config) -> dict[str, int]:
    """Return smaller batches and fewer calibration samples for a folder, since a detector's images are large."""
    return {"data.batch_size": 8, "calibration.samples": 256} if config.data.kind == "folder" else {}


register(
    Task(
        "detection",
        f"{__name__}.handler.DetectionHandler",
        metrics=("map", "map50"),
        options=DetectionOptions,
        labels="boxes",
        usual=True,  # `task=auto` chooses this task for labels that are boxes
        needs=("graph", "suppression"),  # the target's file must hold a graph, and be able to run NMS in it
        defaults=_defaults,
    )
)
