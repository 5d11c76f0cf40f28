"""Models of sentence-transformers, and any other model that gives a vector or one score for each sample.

A model of sentence-transformers has JSON files beside its weights: `MODULES`, `ENCODER_SETTINGS` and `MODEL_SETTINGS`
are their names. `settings_in` reads one, and gives an empty dict if the model lacks it.

A model that gives vectors is scored by the metric "neighbours": how many of each text's nearest neighbours it keeps. A
model that gives one score is scored by "rank": the rank correlation of its scores with the dense model's.
"""

import importlib.util
from pathlib import Path

import torch
from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.data.splits import shares_in
from paring.data.tables.text_rows import Rows, read_rows
from paring.data.tables.texts import TextData
from paring.data.tables.tokens import Encoder
from paring.errors import ParingError, not_among
from paring.layers.checkpoints import InputRecord
from paring.layers.plain import plain_state
from paring.models import hugging_face
from paring.scoring.logits import logits_of
from paring.sources.encoding import encoder_for
from paring.sources.library_models import LibraryModel, prompt_tokens, stated_length
from paring.sources.objects import Objects, are_pairs
from paring.sources.pipelines import whole_texts
from paring.sources.taken import classes_of_texts
from paring.system.progress import Progress
from paring.tasks.embedding.folder import FOLDER, save_folder
from paring.tasks.embedding.models import (
    ENCODER_SETTINGS,
    MODEL_SETTINGS,
    MODULES,
    Embedder,
    build_embedder,
    is_cross_encoder,
    settings_in,
)
from paring.tasks.embedding.scorer import EmbeddingScorer
from paring.tasks.imitation.handler import ImitationHandler


def _encoder(config: Config, rows: Rows, started: InputRecord | None) -> Encoder:
    """Return the tokenizer with the length, the letter case and the prompt that the model's own settings give it.

    `started` is what the run recorded of its input, if it has started before. The run then keeps that length.
    """
    settings, model = config.data, config.model
    encoder_settings = settings_in(model, ENCODER_SETTINGS)
    model_settings = settings_in(model, MODEL_SETTINGS)
    if started is None:
        usual_length = stated_length(encoder_settings.get("max_seq_length"))
    else:
        usual_length = started["preprocessing"]["max_length"]
    config_with_length = config.changed(data=settings.changed(max_length=settings.max_length or usual_length))
    # In sentence-transformers, a text may be as long as the model has positions for.
    encoder = encoder_for(config_with_length, rows, whole_length=bool(settings_in(model, MODULES)))
    if encoder_settings.get("do_lower_case"):
        from tokenizers import normalizers

        backend = encoder.tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    prompt_name = settings.prompt or model_settings.get("default_prompt_name")
    if prompt_name is not None:
        prompts = model_settings.get("prompts") or {}
        if prompt_name not in prompts:
            raise ParingError(
                not_among(f"data.prompt={prompt_name} is not one of the model's prompts", prompt_name, prompts)
            )
        encoder.prompt = prompts[prompt_name]
    return encoder


class EmbeddingHandler(ImitationHandler):
    reads_own_files = True
    scorer_class = EmbeddingScorer

    def recognises(self, config: Config) -> bool:
        has_no_labels = config.data.kind == "table" and config.data.label is None
        return has_no_labels and bool(settings_in(config.model, MODULES))

    def recognises_objects(self, objects: Objects) -> bool:
        if are_pairs(objects.data):
            return len(classes_of_texts(objects)) == 1  # a cross-encoder gives one score for a pair
        return objects.library is not None  # the model is an object of sentence-transformers

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        settings = config.data
        if settings.kind != "table":
            raise ParingError("task=embedding takes its texts from data=table")
        rows = read_rows(Path(settings.root), settings.text, label=None)
        scores_pairs = is_cross_encoder(config.model)
        columns_needed = 2 if scores_pairs else 1
        if len(rows.columns) != columns_needed:
            raise ParingError("a cross-encoder takes two columns in data.text, and an embedding takes one")
        encoder = _encoder(config, rows, started)
        classes = ["score"] if scores_pairs else []
        # The second argument is the targets, of which there are none.
        data = TextData(rows, None, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
        data.labels = "none"
        data.model_is_trained = True
        data.task = {
            "metric": "rank" if scores_pairs else "neighbours",
            "prompt_tokens": prompt_tokens(encoder.tokenizer, encoder.prompt),
        }
        return data

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        """Return the data among the `objects` that were passed to `paring.compress`, and choose the metric."""
        data = super().take(objects, config, progress)
        if objects.has_texts:
            gives_one_score = are_pairs(objects.data) and len(data.classes) == 1
        else:
            gives_one_score = logits_of(objects.first_batch(config.data).output)[0].numel() == 1
        data.task = {"metric": "rank" if gives_one_score else "neighbours"}
        return data

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        model = config.model
        if model.kind != "hf" or is_cross_encoder(model):
            return super().build_model(config, record, pretrained)
        return build_embedder(model, record["task"].get("prompt_tokens", 0), pretrained=pretrained and model.pretrained)

    def require_same_as_library(self, config: Config, data: Data, dense: nn.Module) -> None:
        """Refuse a model whose vectors differ from those of sentence-transformers, if that is installed."""
        super().require_same_as_library(config, data, dense)
        model = config.model
        is_as_published = model.pretrained and not (model.args or config.weights or config.start)
        if not isinstance(dense, Embedder) or not isinstance(data, TextData) or not is_as_published:
            return
        if not settings_in(model, MODULES) or importlib.util.find_spec("sentence_transformers") is None:
            return
        from sentence_transformers import SentenceTransformer

        with hugging_face.loading(model):
            original = SentenceTransformer(
                model.name, device="cpu", model_kwargs={"dtype": torch.float32}, **hugging_face.hub_options(model)
            )
        encoder = data.encoder
        # Make the library put the same prompt before each text as Paring does.
        original.prompts = {"own": encoder.prompt}
        original.default_prompt_name = "own"
        library = LibraryModel(original, dense, encoder.tokenizer, original.max_seq_length or 0, encoder.prompt)
        if texts := whole_texts(data):  # a few texts that are short enough not to be cut
            library.require_same_answers(encoder, texts)

    def save_beside(self, config: Config, data: Data, dense: nn.Module, model: nn.Module, folder: Path) -> None:
        """Write a folder that sentence-transformers loads, unless the model's sizes have changed."""
        if not isinstance(dense, Embedder) or not isinstance(data, TextData):
            return
        state = plain_state(model)
        dense_shapes, shapes = ({key: x.shape for key, x in tensors.items()} for tensors in (dense.state_dict(), state))
        if dense_shapes == shapes:
            save_folder(config.model, dense, state, data.encoder.tokenizer, folder / FOLDER)
