"""The handler of the task `embedding`, for models that give a vector or one score for each sample.

Most are models of sentence-transformers. Those have JSON files beside their weights, which the constants `MODULES`,
`ENCODER_SETTINGS` and `MODEL_SETTINGS` name. `settings_in` reads one, and gives an empty dict if the model lacks it. So
having the file `MODULES` marks such a model. A cross-encoder is one that gives a score for a pair of texts.

The task needs no labels, since the compressed model is compared with the dense (uncompressed) one. A model that gives
vectors is scored by the metric "neighbours": how many of each text's nearest neighbours it keeps. A model that gives
one score is scored by "rank": the rank correlation of its scores with the dense model's.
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


def _text_encoder(config: Config, rows: Rows, started: InputRecord | None) -> Encoder:
    """Return the `Encoder` that turns texts into tokens, with the length, letter case and prompt of the model's files.

    The prompt is a text that is put before every input. `started` is what a resumed run recorded about its data when it
    began, and such a run keeps its length. For a new run it is None.
    """
    data_settings = config.data
    model = config.model
    transformer_settings = settings_in(model, ENCODER_SETTINGS)
    model_settings = settings_in(model, MODEL_SETTINGS)
    if started is None:
        default_length = stated_length(transformer_settings.get("max_seq_length"))  # None if there is no limit
    else:
        default_length = started["preprocessing"]["max_length"]
    data_settings = data_settings.changed(max_length=data_settings.max_length or default_length)
    # If there is still no length, `whole_length` lets a text be as long as the model has positions for, as
    # sentence-transformers does. Any other model gets Paring's usual limit.
    encoder = encoder_for(config.changed(data=data_settings), rows, whole_length=bool(settings_in(model, MODULES)))
    if transformer_settings.get("do_lower_case"):
        from tokenizers import normalizers

        backend = encoder.tokenizer.backend_tokenizer
        existing = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
    prompt_name = data_settings.prompt or model_settings.get("default_prompt_name")
    if prompt_name is not None:
        prompts = model_settings.get("prompts") or {}
        if prompt_name not in prompts:
            raise ParingError(
                not_among(f"data.prompt={prompt_name} is not one of the model's prompts", prompt_name, prompts)
            )
        encoder.prompt = prompts[prompt_name]
    return encoder


class EmbeddingHandler(ImitationHandler):
    reads_own_files = True  # so `paring eval` loads the data as the run did
    scorer_class = EmbeddingScorer

    def recognises(self, config: Config) -> bool:
        """Return whether `task=auto` means this task: for a model of sentence-transformers and unlabelled texts."""
        has_no_labels = config.data.kind == "table" and config.data.label is None
        return has_no_labels and bool(settings_in(config.model, MODULES))

    def recognises_objects(self, objects: Objects) -> bool:
        """Return whether `task=auto` means this task for the model and data that are passed to `paring.compress`."""
        if are_pairs(objects.data):
            return len(classes_of_texts(objects)) == 1  # the head has one output, as a cross-encoder's does
        return objects.library is not None  # the model is an object of sentence-transformers

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        """Read the texts of the config's table, and choose the metric.

        A run calls this when it starts or resumes, to load the data that its config names.
        """
        settings = config.data
        if settings.kind != "table":
            raise ParingError("task=embedding takes its texts from data=table")
        rows = read_rows(Path(settings.root), settings.text, label=None)
        scores_pairs = is_cross_encoder(config.model)
        columns_needed = 2 if scores_pairs else 1
        if len(rows.columns) != columns_needed:
            raise ParingError("a cross-encoder takes two columns in data.text, and an embedding takes one")
        encoder = _text_encoder(config, rows, started)
        classes = ["score"] if scores_pairs else []  # the names of the head's outputs
        # The None is the targets. `shares_in` says how much of the data to set aside for validation and the test.
        data = TextData(rows, None, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
        data.labels = "none"
        data.model_is_trained = True
        # These settings of the task follow from the data. `build_model` reads them back as `record["task"]`.
        data.task = {
            "metric": "rank" if scores_pairs else "neighbours",
            "prompt_tokens": prompt_tokens(encoder.tokenizer, encoder.prompt),  # how many tokens the prompt has
        }
        return data

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        """Return the data among the `objects` that were passed to `paring.compress`, and choose the metric."""
        data = super().take(objects, config, progress)
        if objects.has_texts:
            gives_one_score = are_pairs(objects.data) and len(data.classes) == 1
        else:
            # `logits_of` picks the main tensor out of the model's output, and `[0]` takes the first sample's.
            gives_one_score = logits_of(objects.first_batch(config.data).output)[0].numel() == 1
        data.task = {"metric": "rank" if gives_one_score else "neighbours"}
        return data

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        """Build an `Embedder`, which is a transformer with its pooling, if the model is one of Hugging Face.

        A cross-encoder or a user's own model needs no pooling, and is built as for any other task.

        A run calls this whenever it needs a new dense model.
        """
        model = config.model
        if model.kind != "hf" or is_cross_encoder(model):
            return super().build_model(config, record, pretrained)
        return build_embedder(model, record["task"].get("prompt_tokens", 0), pretrained=pretrained and model.pretrained)

    def require_same_as_library(self, config: Config, data: Data, dense: nn.Module) -> None:
        """Refuse a model whose vectors differ from those of sentence-transformers, if that is installed.

        A run calls this in its checks before the compression.
        """
        super().require_same_as_library(config, data, dense)  # compares with transformers' pipeline, if one applies
        model = config.model
        # `model.args` changes the configuration, and `weights` and `start` load other weights. The library would see
        # neither change, so the two models could not be compared.
        is_as_published = model.pretrained and not (model.args or config.weights or config.start)
        if not isinstance(dense, Embedder) or not isinstance(data, TextData) or not is_as_published:
            return
        if not settings_in(model, MODULES) or importlib.util.find_spec("sentence_transformers") is None:
            return
        from sentence_transformers import SentenceTransformer

        with hugging_face.loading(model):  # turns a failure to load into an error for the user
            original = SentenceTransformer(
                model.name, device="cpu", model_kwargs={"dtype": torch.float32}, **hugging_face.hub_options(model)
            )
        encoder = data.encoder
        # Make the library put the same prompt before each text as Paring does. Any name would do for it.
        original.prompts = {"own": encoder.prompt}
        original.default_prompt_name = "own"
        # `max_seq_length` is the number of tokens at which the library cuts a text. 0 stands in if it states none.
        both_models = LibraryModel(original, dense, encoder.tokenizer, original.max_seq_length or 0, encoder.prompt)
        if texts := whole_texts(data):  # a few texts that are short enough not to be cut
            both_models.require_same_answers(encoder, texts)

    def save_beside(self, config: Config, data: Data, dense: nn.Module, model: nn.Module, folder: Path) -> None:
        """Write the compressed `model` as a folder that sentence-transformers loads.

        Nothing is written if a tensor's shape differs from the dense model's, since the folder copies its settings.

        A run calls this when it writes the final weights beside the exported file.
        """
        if not isinstance(dense, Embedder) or not isinstance(data, TextData):
            return
        state = plain_state(model)  # an ordinary state dict, with masks and rounding applied to the weights
        shapes = {key: tensor.shape for key, tensor in state.items()}
        dense_shapes = {key: tensor.shape for key, tensor in dense.state_dict().items()}
        if dense_shapes == shapes:
            save_folder(config.model, dense, state, data.encoder.tokenizer, folder / FOLDER)
