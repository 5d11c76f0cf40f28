"""The handler of the task `classification`, which chooses one class for each sample."""

from collections.abc import Sequence

from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.models.heads import keeps_head
from paring.scoring.classes import ClassScorer
from paring.scoring.scorer import Scorer
from paring.system.progress import Progress
from paring.tasks.classification.scorer import MeasuredClassScorer
from paring.tasks.task import TaskHandler


class ClassificationHandler(TaskHandler):
    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        multi_label = bool(settings.multi_label)
        if settings.metric == "accuracy":
            return ClassScorer(classes, label_smoothing, multi_label=multi_label)
        return MeasuredClassScorer(classes, label_smoothing, settings.metric, multi_label=multi_label)

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        """Load the data, and note in it whether the model is a multi-label one, with a sigmoid for each class.

        That is noted only if each sample has one class, and the model keeps its pretrained head.

        A run calls this when it starts or resumes, to load the data that its config names.
        """
        data = super().load(config, progress, started)
        has_sigmoids = config.model.kind == "hf" and hugging_face.is_multi_label(config.model)
        if has_sigmoids and data.labels == "class" and keeps_head(config, data.classes):
            data.task = {"multi_label": True}  # this becomes `settings.multi_label` in `scorer`
        return data

    def purpose(self, data: Data) -> str:
        # A run prints a line about the data that it has loaded, which other tasks end with, say, ", for regression".
        return ""
