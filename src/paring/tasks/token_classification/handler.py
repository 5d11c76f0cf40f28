"""The task of a tagger, which gives each word of a text a tag, such as B-PER for the first word of a name."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.graph.inputs import Batch
from paring.inference.file import Prediction
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Scorer
from paring.sources.objects import Objects
from paring.sources.taken import take_texts
from paring.system.progress import Progress
from paring.tasks.imitation.targets import DenseOutputs
from paring.tasks.task import Builder, DenseLoader, TaskHandler
from paring.tasks.token_classification.scorer import TagScorer
from paring.tasks.token_classification.source import HEAD, TaggedTexts, load_sentences
from paring.tasks.token_classification.standalone import answer, entities


class _DenseTags(DenseOutputs):
    """Texts without labels, whose words get the tags that the dense model predicts."""

    def target_for(self, output: Any, batch: Batch) -> Tensor:
        # The data's own target only marks where tags belong: it is 0 at the first token of each word, and -1 elsewhere.
        _, placeholders = batch
        return logits_of(output).argmax(2).to(placeholders).masked_fill(placeholders < 0, -1)


class TokenClassificationHandler(TaskHandler):
    """Handles taggers. `HEAD` is how the names of transformers' taggers end, as in BertForTokenClassification."""

    script = (entities, answer)  # the functions that are copied into a run's `predict.py`
    reads_own_files = True  # so `paring eval` loads the data as the run did
    load = staticmethod(load_sentences)

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        return TagScorer(classes, label_smoothing)

    def recognises(self, config: Config) -> bool:
        # Under `task=auto`, each task is asked this in turn before the data is loaded.
        return config.data.kind == "table" and hugging_face.has_architecture(config.model, f"For{HEAD}")

    def recognises_objects(self, objects: Objects) -> bool:
        # `paring.compress` asks each task this in turn, to choose the task for what it is passed.
        return objects.has_texts and HEAD in type(objects.model).__name__

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        """Return the data that is passed to `paring.compress`. Plain texts come without tags."""
        if not objects.has_texts:
            return super().take(objects, config, progress)
        data = take_texts(objects, config.data, TaggedTexts)
        data.labels = "token classes"
        data.task = {"unlabelled": True}  # so `complete` lets the dense model supply the tags
        return data

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        # A run calls this whenever it needs a new dense model.
        settings = config.model
        if settings.kind != "hf":
            return super().build_model(config, record, pretrained)
        return hugging_face.build(
            settings, len(record["classes"]), pretrained=pretrained and settings.pretrained, purpose=HEAD
        )

    def complete(self, settings: PluginConfig, data: Data, dense: DenseLoader, build: Builder) -> Data:
        """Return the data. If it has no labels, the dense model's predicted tags become its targets.

        A run calls this when it has loaded its data, before it compresses.
        """
        return _DenseTags(data, dense()) if settings.unlabelled else data

    def phrase(self, answer: Prediction) -> str:
        # `paring predict` prints these words after each input's name.
        return ", ".join(f"{span['text']} ({span['label']})" for span in answer["spans"]) or "no entity"
