"""The handler of the task `causal_lm`, for language models of the transformers library.

The data is text that is cut into "windows", which are rows of tokens of one length. The model is normally compressed
one transformer block at a time. A `ShippedFile` is the file that a run has exported, which `paring eval` and `paring
predict` open. `Objects` holds the model and the data that a caller has passed to `paring.compress`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.config.plugins import goes_by_blocks
from paring.config.schema import Config, PluginConfig
from paring.config.words import key_of
from paring.data.batches import Data
from paring.errors import ParingError, name_some
from paring.graph.blocks import Stack, exempt_outer_layers
from paring.graph.calls import copy_of
from paring.graph.devices import main_device
from paring.graph.inputs import Batch, Inputs
from paring.inference.file import ShippedFile
from paring.layers.checkpoints import InputRecord
from paring.models.hugging_face import positions_in
from paring.models.language_models import (
    as_language_model,
    generation_settings,
    load_language_model,
    require_as_configured,
    stored_dtype,
    window_length,
)
from paring.scoring.next_tokens import DIVERGENCE, PERPLEXITY, NextTokenScorer
from paring.scoring.scorer import Scorer
from paring.sources.digests import marks_of, short_digest
from paring.sources.objects import Objects
from paring.system.files import PlainData
from paring.system.progress import Progress
from paring.targets.graphs import ExportOptions, Graphs, LanguageParts
from paring.targets.weights.artifact import LanguageArtifact
from paring.tasks.causal_lm.prompts import continue_prompt
from paring.tasks.causal_lm.sources import load_windows, take_windows
from paring.tasks.causal_lm.standalone import answer
from paring.tasks.causal_lm.text_windows import batch_of, read_texts, windows_of
from paring.tasks.task import TaskHandler

_DIGEST_TOKENS = 16  # how many tokens the model is run on for its digest
# The keys of the model's configuration that do not change what it computes.
_NOT_IN_DIGEST = ("_name_or_path", "transformers_version", "use_cache", "architectures")
_EVAL_KEYS = ("data.sequence_length", "data.test_windows", "threads")  # what `paring eval` takes besides `data.test`


def _artifact_of(file: ShippedFile) -> LanguageArtifact:
    """Return the opened file, with its model and tokenizer. Refuse a file that holds a graph, and not just weights."""
    if file.backend.target.holds_graph:  # asked first, since opening a graph is slow and may need a GPU
        raise ParingError(f"{file.path} gives a language model's logits; load it with torch.export.load")
    return file.artifact  # type: ignore[return-value]


class CausalLmHandler(TaskHandler):
    script = (answer,)  # the functions that are copied into a run's `predict.py`

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        metric = DIVERGENCE if settings.metric == DIVERGENCE.name else PERPLEXITY
        return NextTokenScorer((), label_smoothing, metric)  # the empty tuple is the names of the classes

    def recognises_objects(self, objects: Objects) -> bool:
        """Return whether the model is one of transformers that predicts the next token.

        `paring.compress` asks each task this in turn, to choose the task for what it is passed.
        """
        # These are the names of the model's class and of its base classes, as far as they belong to transformers.
        names = [base.__name__ for base in type(objects.model).__mro__ if base.__module__.startswith("transformers")]
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        # A run calls this when it starts or resumes, to load the data that its config names.
        data = load_windows(config, progress)
        data.dtype = stored_dtype(config.model)  # the precision of the model's checkpoint
        return data

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        """Return the caller's texts or tokens as windows, and prepare the caller's model in place.

        `paring.compress` calls this in place of `load`, with the model and the data that it is passed.
        """
        data = take_windows(objects, config.data)
        data.dtype = next(objects.model.parameters()).dtype
        require_as_configured(objects.model)  # refuses tensors that differ from what `model.config` describes
        # Mark the layers outside the transformer's blocks to stay uncompressed, except those that `blocks.also` names.
        exempt_outer_layers(as_language_model(objects.model), config.blocks.also)
        return data

    @torch.no_grad()
    def digest(self, objects: Objects, batches: Iterator[Batch]) -> str:
        """Return a digest of the logits for a few tokens, in float32, and of the settings that ship with the model.

        `paring.compress` calls this so that a resumed run can tell whether it has the same model.
        """
        stack = Stack(copy_of(objects.model), torch.device("cpu"))  # this runs the model block by block
        inputs, _ = next(batches)
        tokens = inputs["input_ids"][:1, :_DIGEST_TOKENS]
        states = stack.through(stack.first_states(tokens), stack.numbers)  # embed, and then run all the blocks
        settings = {key: value for key, value in stack.model.config.to_dict().items() if key not in _NOT_IN_DIGEST}
        # The marks are a few weighted sums of the logits. Only three digits of each go into the digest.
        return short_digest([[f"{mark:.3g}" for mark in marks_of(stack.logits(states[0]))], sorted(settings.items())])

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        # A run calls this whenever it needs a new dense model.
        # As in `take`, the layers outside the blocks are marked to stay uncompressed.
        return exempt_outer_layers(load_language_model(config.model, download=pretrained), config.blocks.also).train()

    def purpose(self, data: Data) -> str:
        # When a run has loaded its data, it prints the counts of samples, and these words follow them.
        return f" windows of {data.preprocessing['sequence_length']:,} tokens"

    def resized(self, model: nn.Module, inputs: Any, size: int) -> Inputs:
        """Return a batch of `size` copies of the first window. The model is not run, since that takes much memory.

        A run calls this when it needs an example input, such as the one to export with.
        """
        return {"input_ids": inputs["input_ids"][:1].repeat(size, 1)}

    def graphs(self, config: Config, data: Any, model: nn.Module, options: ExportOptions) -> Graphs:
        """Return the model for export, with what a target needs to write a language model, such as the tokenizer.

        A run calls this for each export, of the dense model or of the compressed one.
        """
        language = LanguageParts(
            tokenizer=data.tokenizer,
            generation=generation_settings(config.model, model),
            windows=data.windows,
            # A model that is compressed as a whole is held in float32, and ships in its original precision.
            dtype=None if goes_by_blocks(config) else data.dtype,
            quant=config.quant,
            device=main_device(config.trainer),
            is_trusted=bool(config.model.trust_remote_code),
        )
        return super().graphs(config, data, model, replace(options, language=language))

    def eval_overrides(self, file: ShippedFile, words: Sequence[str]) -> list[str]:
        """Return the config overrides for `paring eval`, from the user's KEY=VALUE `words`.

        `paring eval` calls this before it loads the data, unless it needs the folder of the file's run.
        """
        words = [word.replace("data.root=", "data.test=", 1) for word in words]  # either key may name the text
        unknown = [word for word in words if key_of(word) not in ("data.test", *_EVAL_KEYS)]
        if unknown or "data.test" not in map(key_of, words):
            got = f"; it got {name_some(unknown)}" if unknown else ""
            raise ParingError(
                f"for a language model, paring eval needs data.test=FILE, and takes {name_some(_EVAL_KEYS)}{got}"
            )
        # The model's name and the training text are only stand-ins: `test_batches` reads neither.
        return ["model=hf", "model.name=none", "data=text", "data.train=none", *words]

    def test_batches(self, file: ShippedFile, config: Config) -> Iterable[Batch]:
        """Return the text of `data.test` in windows, which by default are as long as those of the file's run.

        `paring eval` calls this for the batches to score, with the config that `eval_overrides` has set.
        """
        artifact = _artifact_of(file)
        settings = config.data
        path = Path(str(settings.test))
        # `file.steps` is the preprocessing that the file's run used. `positions_in` gives the model's limit of tokens.
        length = window_length(
            positions_in(artifact.model.config), settings.sequence_length or file.steps["sequence_length"]
        )
        text = read_texts(path, artifact.tokenizer)
        windows = windows_of(
            text, path, artifact.tokenizer, length, settings.test_windows, start_token=file.steps["start_token"]
        )
        return map(batch_of, windows.split(1))

    def samples_are(self, file: ShippedFile) -> str:
        # `paring eval` prints this word after the number of samples that it has scored.
        return "windows"

    def predict(self, file: ShippedFile, given: Sequence[str], tokens: int) -> Iterator[PlainData]:
        """Continue each of the prompts in `given` by up to `tokens` tokens.

        `paring predict` calls this with the inputs on its command line.
        """
        if tokens < 1:
            raise ParingError(f"--tokens {tokens} must be at least 1")
        artifact = _artifact_of(file)
        return (continue_prompt(artifact.model, artifact.tokenizer, prompt, tokens) for prompt in given)

    def in_words(self, file: ShippedFile, answer: Mapping[str, Any]) -> str:
        # `paring predict` calls this for the line that it prints for each answer.
        # The answer's `input` is the prompt, and its `label` is the new text. A chat's reply gets a line of its own.
        separator = "\n" if _artifact_of(file).tokenizer.chat_template else ""
        return f"{answer['input']}{separator}{answer['label']}"
