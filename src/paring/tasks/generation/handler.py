"""The base handler of the tasks whose model generates text with an encoder and a decoder.

The "original" is the model as transformers has it. A task converts it into an `EncoderDecoder`, which is what a run
compresses. Before that work, the run checks that the two write the same texts.

A source is what a text is generated from, such as a clip of speech or a sentence. `config` is Paring's config, whereas
`configuration` is the original's own, and `generation` is its `GenerationConfig`. `TaskHandler` says when each of its
methods is called.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from paring.calibration.scans.tables import weights_hash
from paring.config.schema import Config, ModelConfig, PluginConfig
from paring.config.words import key_of
from paring.data.batches import Data
from paring.data.images.folder_images import chunks
from paring.errors import ParingError
from paring.graph.calls import call, copy_of, evaluating
from paring.graph.inputs import Batch, Inputs
from paring.graph.trees import NamedTensors, map_tensors, on_device
from paring.inference.file import Prediction, ShippedFile
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.sources.objects import Objects
from paring.system.digests import cache_key
from paring.system.files import PlainData
from paring.system.progress import Progress
from paring.targets.graphs import ExportOptions, Graphs
from paring.tasks.generation.answering import DECODER_INPUT, Generating, generated_by_files
from paring.tasks.generation.data import SourcesAndTexts
from paring.tasks.generation.dense_texts import DenseTexts
from paring.tasks.generation.graphs import runs_in_encoder, two_graphs
from paring.tasks.generation.network import EncoderDecoder, linear_layers
from paring.tasks.task import Builder, DenseLoader, TaskHandler

_CHECKED_SAMPLES = 3  # each file is checked on so many real samples
_COMPARED_SAMPLES = 2  # so many texts are compared with the original's
_NEAR_TIE = 1e-3  # of two tokens whose logits are this close, either may win, by the order in which floats are added
# How the names of transformers' classes end if they generate text, as in MarianMTModel.
_GENERATING_CLASS_ENDINGS = ("ForConditionalGeneration", "MTModel", "WithLMHeadModel")


def require_extra(*modules: str) -> None:
    """Refuse to go on if one of these modules, which come with Paring's extra `generation`, is not installed."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ParingError(f"this task needs {missing[0]}: pip install '.[generation]' in Paring's folder")


def generation_config(settings: ModelConfig) -> Any:
    """Return the model's settings for generating text. Older models have them in their main configuration."""
    with hugging_face.loading(settings) as transformers:
        with suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
        return transformers.GenerationConfig.from_pretrained(
            settings.name, config_file_name="config.json", _from_model_config=True, revision=settings.revision
        )


def _first_difference(ours: list[int], theirs: list[int]) -> int | None:
    """Return the first index at which two texts have different tokens, or None if they agree until one ends."""
    for index, (our_token, their_token) in enumerate(zip(ours, theirs, strict=False)):
        if our_token != their_token:
            return index
    return None


class GenerationHandler(TaskHandler):
    """A subclass reads its data and converts its models. The last function of its `graph_script` generates text."""

    reads_own_files = True
    model_types: ClassVar[Sequence[str]]
    """The values of `model_type` in the configurations of the models that the task takes."""
    auto_class_ending: ClassVar[str]  # the end of the name of transformers' class, as in `AutoModelForSeq2SeqLM`
    encoder_axes: ClassVar[dict[str, dict[int, str]]]
    """The inputs of the encoder's graph, each with its dynamic axes."""

    def converted(self, original: Any) -> EncoderDecoder:
        """Return the original as an `EncoderDecoder`, which takes its layers over."""
        raise NotImplementedError

    def read_data(self, config: Config, configuration: Any, generation: Any) -> SourcesAndTexts:
        """Return the data that the config names, for a model with this configuration and these generation settings."""
        raise NotImplementedError

    def given_data(self, objects: Objects, config: Config) -> SourcesAndTexts:
        """Return the data that is passed to `paring.compress`. `objects.model` is still the original."""
        raise NotImplementedError

    def encoder_inputs(self, model: Any, source: NamedTensors) -> NamedTensors:
        """Return the inputs of the encoder's graph for a batch's source."""
        return source

    def original_text(self, original: Any, source: NamedTensors, settings: PlainData) -> list[int]:
        """Return the tokens that the original generates for one source, with the prompt.

        `settings` are the task's, which have the decoding "rules".
        """
        raise NotImplementedError

    def answer(self, runners: Any, inputs: Any) -> Any:
        return generated_by_files(self.graph_script[-1], runners, inputs)

    def recognises(self, config: Config) -> bool:
        generates = hugging_face.has_architecture(config.model, *_GENERATING_CLASS_ENDINGS)
        return generates and hugging_face.configuration(config.model).model_type in self.model_types

    def recognises_objects(self, objects: Objects) -> bool:
        model_type = getattr(objects.model_config, "model_type", None)
        return model_type in self.model_types and hasattr(objects.model, "generate")

    def _require_known(self, configuration: Any) -> None:
        model_type = getattr(configuration, "model_type", None)
        if model_type not in self.model_types:
            raise ParingError(
                f"task={self.task.name} takes a model of transformers whose type is one of "
                f"{', '.join(self.model_types)}, but this one's is {model_type}"
            )

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        configuration = hugging_face.configuration(config.model)
        self._require_known(configuration)
        data = self.read_data(config, configuration, generation_config(config.model))
        data.cache_folder = Path(config.cache_dir)
        return data

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        self._require_known(objects.model_config)
        original = objects.model.float().eval()
        data = self.given_data(objects, config)
        data.cache_folder = Path(config.cache_dir)
        objects.model = self.converted(copy_of(original)).train()
        self._require_same_texts(original, objects.model, data)
        return data

    def digest(self, objects: Objects, batches: Iterator[Batch]) -> str:
        return ""  # the model's code is Paring's own, so the digest of its tensors says all

    def _original(self, settings: ModelConfig, *, pretrained: bool) -> nn.Module:
        return hugging_face.build(settings, classes=0, pretrained=pretrained, purpose=self.auto_class_ending)

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        return self.converted(self._original(config.model, pretrained=pretrained and config.model.pretrained)).train()

    def generating(self, model: Any, settings: PlainData) -> Generating:
        """Return a module that generates text with the model. `settings` are the task's, with the decoding `rules`."""
        return Generating(model, self.graph_script[-1], {"task": settings}, list(self.encoder_axes))

    def answering(self, model: nn.Module, data: Data) -> nn.Module:
        return self.generating(model, dict(data.task))

    def complete(self, settings: PluginConfig, data: Any, dense: DenseLoader, build: Builder) -> Data:
        """Let the data get the dense model's texts, for teacher forcing and in place of missing references."""
        model = dense()
        generating = self.answering(model, data)

        def generate(sources: list[Any]) -> list[list[int]]:
            batches = (generating(data.inputs_of(batch))["tokens"] for batch in chunks(sources, data.batch_size))
            return [row[row >= 0].tolist() for tokens in batches for row in tokens]

        key = cache_key(weights_hash(model), data.task["rules"])
        data.dense_texts = DenseTexts(data.cache_folder / f"dense-text-{key}.sqlite", generate)
        return data  # type: ignore[no-any-return]

    def require_same_as_library(self, config: Config, data: Any, dense: nn.Module) -> None:
        model = config.model
        # `take` has checked a caller's model. The library would not see the weights of `weights` or `start`.
        if model.kind == "hf" and model.pretrained and not (config.weights or config.start):
            original = self._original(model, pretrained=True).eval()
            self._require_same_texts(original, dense, data)

    def _require_same_texts(self, original: Any, model: nn.Module, data: SourcesAndTexts) -> None:
        """Refuse a model that writes other texts than transformers' `generate` does with the original."""
        settings = dict(data.task)
        for source in data.pieces[:_COMPARED_SAMPLES]:
            inputs = data.inputs_of([source])
            (ours,) = self.answering(model, data)(inputs)["tokens"].tolist()
            with torch.no_grad():
                theirs = self.original_text(original, inputs, settings)
            place = _first_difference(ours, theirs)
            if place is None:
                continue
            # The texts may part at a near tie, which the logits for the token at `place` show.
            earlier_tokens = theirs[: max(place, 1)]  # the decoder needs at least one
            with evaluating(model):
                logits = call(model, {**inputs, DECODER_INPUT: torch.tensor([earlier_tokens])})[0, -1]
            starts_differently = place == 0  # the start token is not chosen by its logit, so no tie explains that
            if starts_differently or abs(logits[ours[place]] - logits[theirs[place]]) > _NEAR_TIE:
                text_of = data.vocabulary.text_of
                raise ParingError(
                    f"Paring's decoding differs from that of transformers for this model. For {source.name[:60]!r} it "
                    f"writes {text_of(ours)[:100]!r}, where `generate` writes {text_of(theirs)[:100]!r}"
                )

    def float_input_layers(self, model: Any) -> list[str]:
        """Return the layers of the decoder's graph, which should round only their weights."""
        return [name for name in linear_layers(model) if not runs_in_encoder(model, name)]

    def resized(self, model: nn.Module, inputs: Inputs, size: int) -> Inputs:
        """Return a batch of `size` copies of the first sample."""
        return map_tensors(lambda _, x: x[:1].repeat_interleave(size, 0), inputs)  # type: ignore[no-any-return]

    def graphs_of(self, model: Any, example: Any, options: ExportOptions) -> Graphs:
        def sample_of(batch: Any) -> tuple[NamedTensors, Tensor]:
            """Return the encoder's inputs for a batch's last sample, which is its longest, and that sample's text."""
            inputs = on_device({name: x[-1:] for name, x in batch.items()}, model.head.weight.device)
            tokens = inputs.pop(DECODER_INPUT)[0]
            with evaluating(model):
                return self.encoder_inputs(model, inputs), tokens

        samples = list(map(sample_of, [example, *options.samples[:_CHECKED_SAMPLES]]))
        return two_graphs(model, samples, self.encoder_axes, options)

    def needs_run_folder(self, file: ShippedFile, words: Sequence[str]) -> bool:
        if fixed := [key for key in map(key_of, words) if key.startswith("task.") and key != "task.metric"]:
            raise ParingError(f"{fixed[0]} is part of the files, so paring eval cannot change it")
        return True

    def samples_in_argument(self, argument: str, about: PlainData) -> Iterator[tuple[str, list[Any]]]:
        """Yield the name and the source's arrays for each sample that an argument of `paring predict` stands for."""
        read_samples = self.preparation(about["preprocessing"]).functions[-1]  # as `predict.py` reads them
        return read_samples(argument, about)  # type: ignore[no-any-return]

    def predict(self, file: ShippedFile, given: Sequence[str], tokens: int) -> Iterator[Prediction]:
        about = {**file.metadata, "file": file.path}
        answer_for = self.script_for(file.task)[-1]
        for argument in given:
            try:
                for name, arrays in self.samples_in_argument(argument, about):
                    # `answer` passes the inputs on in their order, so their names do not matter.
                    output = file.artifact.predict({str(index): torch.as_tensor(x) for index, x in enumerate(arrays)})
                    yield {"input": name, **answer_for(name, output, about)}
            except (OSError, ValueError) as error:
                raise ParingError(f"cannot run on {argument}: {error}") from error

    def phrase(self, answer: Prediction) -> str:
        return str(answer["text"])
