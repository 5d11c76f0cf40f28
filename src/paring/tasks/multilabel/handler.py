"""Classifiers with a sigmoid for each label."""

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
    reads_own_files = True
    load = staticmethod(load_tagged_rows)

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        return MultiLabelScorer(settings.metric, bool(settings.probabilities), width=len(classes))

    def recognises(self, config: Config) -> bool:
        return isinstance(config.data.label, list)  # the labels are in several columns of a table

    def phrase(self, answer: Prediction) -> str:
        return ", ".join(f"{name} ({chance:.1%})" for name, chance in answer["labels"].items()) or "no label"
