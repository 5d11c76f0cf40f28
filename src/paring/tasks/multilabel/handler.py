"""The handler of the task `multilabel`, for classifiers with a sigmoid for each label."""

from collections.abc import Sequence

from paring.config.schema import Config, PluginConfig
from paring.inference.file import Prediction
from paring.scoring.scorer import Scorer
from paring.tasks.multilabel.scorer import MultiLabelScorer
from paring.tasks.multilabel.source import load_tagged_rows
from paring.tasks.multilabel.standalone import answer
from paring.tasks.task import SigmoidHandler


class MultilabelHandler(SigmoidHandler):
    script = (answer,)  # the functions that are copied into a run's `predict.py`
    reads_own_files = True  # so `paring eval` loads the data as the run did
    load = staticmethod(load_tagged_rows)

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        # `settings.probabilities` is set if the model ends in a sigmoid.
        return MultiLabelScorer(settings.metric, bool(settings.probabilities), width=len(classes))

    def recognises(self, config: Config) -> bool:
        # `task=auto` asks each task this in turn. It means this one if the labels are in several columns of a table.
        return isinstance(config.data.label, list)

    def phrase(self, answer: Prediction) -> str:
        # `paring predict` prints these words after each input's name.
        return ", ".join(f"{name} ({chance:.1%})" for name, chance in answer["labels"].items()) or "no label"
