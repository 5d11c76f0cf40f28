"""The handler of the task `binary`, for classifiers and segmenters with one output.

`data.labels` is the form of the labels: "class" for a class for each sample, "mask" for one for each pixel, and "flag"
for a yes or a no. `data.task` holds the task's settings that follow from the data.
"""

from collections.abc import Sequence

from torch import nn

from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.errors import ParingError, name_some
from paring.layers.checkpoints import InputRecord
from paring.models.builders import build_model
from paring.models.heads import own_labels
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Scorer
from paring.sources.objects import Objects
from paring.system.progress import Progress
from paring.tasks.binary.scorer import BinaryScorer
from paring.tasks.binary.standalone import answer
from paring.tasks.task import SigmoidHandler


class BinaryHandler(SigmoidHandler):
    script = (answer,)  # copied into a run's `predict.py`

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        # `settings.probabilities` is set if the model ends in a sigmoid.
        return BinaryScorer(settings.metric, bool(settings.probabilities))

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        """Load the data. If it has classes, there must be two, and the model's one output scores the second.

        A run calls this when it starts or resumes, to load the data that its config names.
        """
        data = super().load(config, progress, started)
        if data.labels not in ("class", "mask"):
            return data
        if len(data.classes) != 2:
            raise ParingError(f"task=binary needs two classes, but the data has {name_some(data.classes)}")
        if data.labels == "mask":
            data.task = {**data.task, "metric": "iou"}
        data.labels = "flag"  # from here on, a label is a yes or a no
        # The model counts as trained if it comes with a head of one output. `own_labels` names the head's outputs.
        data.model_is_trained = len(own_labels(config)) == 1
        return data

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        """Take the caller's data. A model with several outputs for a sample gives a mask, which IoU scores.

        `paring.compress` calls this in place of `load`, with the model and the data that it is passed.
        """
        data = super().take(objects, config, progress)
        # `logits_of` picks the scores out of the model's output, and `[0]` takes those of the first sample.
        if data.labels == "flag" and logits_of(objects.first_batch(config.data).output)[0].numel() > 1:
            data.task = {"metric": "iou"}
        return data

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        # A run calls this whenever it needs a new dense model.
        return build_model(config.model, classes=1, shape=tuple(record["shape"]), download=pretrained)
