"""The base class of the tasks' handlers: what a task does during a run, and later with the run's exported file.

The dense model is the one before compression. A target is a runtime for which a file is exported, and a `ShippedFile`
is such a file, opened with its metadata. `predict.py` is the script that a run writes beside it, to run it without
Paring.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import nn

from paring.config.schema import Config, PluginConfig
from paring.config.words import key_of, quoted
from paring.data.batches import Data
from paring.data.images.pictures import picture_of
from paring.errors import ParingError, name_some
from paring.graph.axes import of_size
from paring.graph.inputs import Batch, Inputs
from paring.inference.file import Prediction, ShippedFile
from paring.inference.inputs import BATCH_SIZE, inputs_for
from paring.inference.labelled import images_by_class, labelled_texts, paired_images
from paring.inference.preparations import Preparation, Script, preparation_for
from paring.inference.standalone import class_answer, plain_answer
from paring.layers.checkpoints import InputRecord
from paring.models.builders import build_model
from paring.plugins.task import Task
from paring.scoring.scorer import Scorer
from paring.scoring.sigmoids import gives_probabilities
from paring.sources.configured import load_labelled
from paring.sources.digests import results_digest
from paring.sources.objects import Objects
from paring.sources.pipelines import require_same_as_pipeline
from paring.sources.taken import take_batches, take_texts
from paring.system.files import PlainData
from paring.system.progress import Progress
from paring.targets.artifact import Answer, only_graph
from paring.targets.graphs import ExportOptions, Graph, Graphs

DenseLoader = Callable[[], nn.Module]
"""Returns the run's trained dense model. It is a function so that the model is loaded only if a task needs it."""


class Builder(Protocol):
    def __call__(self, *, pretrained: bool) -> nn.Module:
        """Build a new dense model. Without `pretrained`, the caller loads other weights or needs none."""


# The keys of the config that a user may set for `paring eval`.
_EVAL_KEYS = (
    "data.root",
    "data.classes",
    "data.skip_unreadable",
    "data.text",
    "data.label",
    "data.decimal",
    "task.metric",
    "threads",
)


class TaskHandler:
    """Does a task's work: loads its data, builds its model, and scores and runs its exported file.

    A subclass must define `scorer`. The other methods have defaults, which depend on the form of the task's labels,
    `task.labels`, such as "class", "mask" or "values".

    Wherever a method takes `settings`, they are the keys under the config's `task`, plus the settings that follow from
    the data. A missing key reads as None.
    """

    script: Script = ()
    """The functions that are copied into `predict.py`. They may use only NumPy and what they import themselves. The
    last one takes a sample's name, its outputs by name and the file's metadata, and returns the answer as a dict."""
    reads_own_files = False
    """Whether the task's data has a file layout of its own. If so, `paring eval` loads the data as the run did."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        """Return the loss and the metric. `settings.metric` is one of the task's metrics.

        A run and `paring eval` call this for the loss and the metric.
        """
        raise NotImplementedError

    # Choosing the task

    def recognises(self, config: Config) -> bool:
        """Return whether `task=auto` means this task for the config's model and data, whatever the labels' form.

        Under `task=auto`, each task is asked this in turn before the data is loaded.
        """
        return False

    def recognises_objects(self, objects: Objects) -> bool:
        """Return whether `task=auto` means this task for the model and data that are passed to `paring.compress`."""
        return False

    # The data and the model

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        """Load the data that the config names.

        When a run is resumed, `started` is what it recorded about its data when it began. For a new run it is None.
        """
        return load_labelled(config, progress, started, self.task.labels)

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        """Return the data that is passed to `paring.compress`, and prepare `objects.model` for it.

        `objects` holds what the caller has passed: the model, and the batches or texts.
        """
        objects.refuse_encoder_decoder()
        if objects.has_texts:
            return take_texts(objects, config.data)
        return take_batches(objects, config.data, progress, self.task.labels)

    def digest(self, objects: Objects, batches: Iterator[Batch]) -> str:
        """Return a digest of what the caller's model computes on the first batch, by which a run knows it again."""
        return results_digest(objects.model, objects.scorer, next(batches))

    def build_model(self, config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
        """Build the model that the config names, for the classes and the input that `record` describes.

        A run calls this whenever it needs a new dense model.
        """
        return build_model(config.model, len(record["classes"]), tuple(record["shape"]), download=pretrained)

    def complete(self, settings: PluginConfig, data: Data, dense: DenseLoader, build: Builder) -> Data:
        """Return the data, completed with whatever the task has to learn from the model.

        What is learned goes into `data.task` if it is plain values, or into `data.live` if it is Python objects. Both
        later become part of the `settings` that `scorer` gets.

        `dense()` loads the trained dense model. If the weights do not matter, `build` is cheaper.

        A run calls this when it has loaded its data, before it compresses.
        """
        return data

    def purpose(self, data: Data) -> str:
        """Return the words that end the terminal's line about the data that was read, such as ", for regression"."""
        return f", for {self.task.name}"

    def require_same_as_library(self, config: Config, data: Data, dense: nn.Module) -> None:
        """Refuse a model that answers differently when Paring calls it than when its own library does.

        A run calls this in its checks before the compression.
        """
        require_same_as_pipeline(dense, data)

    def float_input_layers(self, model: nn.Module) -> Collection[str]:
        """Return the layers that should round only their weights, where the user leaves the precision to Paring.

        Such are the layers of a decoder that takes one token at a time. Their time goes into reading the weights.
        """
        return ()

    # The file

    def resized(self, model: nn.Module, inputs: Inputs, size: int) -> Inputs:
        """Return a batch of `size` samples that is made from the inputs.

        A run calls this when it needs an example input, such as the one to export with.
        """
        return of_size(model, inputs, size)

    def graphs(self, config: Config, data: Data, model: nn.Module, options: ExportOptions) -> Graphs:
        """Return the model as named graphs, each with an example input. A target writes a file for each graph.

        A run calls this for each export, of the dense model or of the compressed one.
        """
        return self.graphs_of(model, self.resized(model, data.tracing_input, 1), options)

    def graphs_of(self, model: nn.Module, example: Inputs, options: ExportOptions) -> Graphs:
        """Return the graphs, given only an `example` of the model's inputs. `paring export` has nothing more."""
        return {"model": Graph(model, example, options)}

    answer: Answer = staticmethod(only_graph)
    """A function that takes a runner for each of the `graphs` and a batch, and returns the model's output."""
    graph_script: Script = ()
    """For a model of several graphs, the functions that do the work of `answer` in `predict.py`. The last one takes a
    function that runs each graph, the metadata and a sample's input arrays, and returns the outputs by name."""

    def answering(self, model: nn.Module, data: Data) -> nn.Module:
        """Return a module that computes in PyTorch what `answer` computes from the files.

        That is the model itself, unless its forward pass is only for training, as with teacher forcing.
        """
        return model

    def save_beside(self, config: Config, data: Data, dense: nn.Module, model: nn.Module, folder: Path) -> None:
        """Also write the compressed `model` into `folder` in a form that the model's own library loads, if any.

        A run calls this when it writes the final weights beside the exported file.
        """

    def described(self, settings: PluginConfig, data: Data) -> PlainData:
        """Return the task's settings as the exported file's metadata holds them.

        Of the config's values only the numbers and the metric are included, since text may name code or be secret.
        """
        numbers = {key: value for key, value in settings.items() if isinstance(value, int | float)}
        described = {"kind": self.task.name, **data.task, **numbers}
        if settings.metric is not None:
            described["metric"] = settings.metric
        return described

    def preparation(self, steps: PlainData) -> Preparation:
        """Return how `predict.py` prepares an input, from the preprocessing that the file carries."""
        return preparation_for(steps)

    def script_for(self, settings: PluginConfig) -> Script:
        """Return the functions with which `predict.py` turns a sample's outputs into an answer."""
        if self.script:
            return self.script
        # Without labels, the metric `top_class` shows that the outputs are class scores.
        gives_classes = self.task.labels == "class" or settings.metric == "top_class"
        # The last function gives the answer, and those before it are its helpers.
        return (plain_answer, class_answer) if gives_classes else (plain_answer,)

    # `paring eval`

    def needs_run_folder(self, file: ShippedFile, words: Sequence[str]) -> bool:
        """Return whether scoring the file needs the settings of its run, and perhaps the run's dense model.

        `words` are the KEY=VALUE arguments that the user has given to `paring eval`.
        """
        return self.reads_own_files

    def eval_overrides(self, file: ShippedFile, words: Sequence[str]) -> list[str]:
        """Return the config overrides that describe the data to score, given the user's KEY=VALUE `words`.

        `paring eval` calls this before it loads the data, unless it needs the folder of the file's run.
        """
        if unexpected := [word for word in words if key_of(word) not in _EVAL_KEYS]:
            raise ParingError(
                f"paring eval takes {', '.join(_EVAL_KEYS)} as KEY=VALUE, or data=custom with its keys, and the rest "
                f"from the file; it got {name_some(unexpected)}"
            )
        if "data.root" not in map(key_of, words):
            raise ParingError("name what to score: data.root=DIR, laid out as the run's own data was")
        # A file with neither an `encoder` for texts nor a `preprocessing` for images cannot prepare its inputs.
        if (file.encoder is None and file.preprocessing is None) or self.task.labels == "any":
            raise ParingError(
                f"{file.path} does not say how to prepare an image, or how to score it: one from data=custom or "
                "task=custom cannot. Give the run's data=custom data._target_=..., and its task, in place of data.root."
            )
        if file.encoder is None:
            return ["data=folder", *words]
        return ["data=table", f"data.label={quoted(file.encoder.label or 'label')}", *words]

    def test_batches(self, file: ShippedFile, config: Config) -> Iterable[Batch]:
        """Return the labelled batches that the config names, prepared as the file says."""
        has_values = self.task.labels == "values"
        if file.encoder is not None:
            return labelled_texts(file, file.encoder, config.data, numbers=has_values)
        assert file.preprocessing is not None
        if has_values or file.task.masks is not None:
            return paired_images(file, file.preprocessing, Path(config.data.root))
        return images_by_class(file, file.preprocessing, config.data)

    def samples_are(self, file: ShippedFile) -> str:
        """Return what `paring eval` calls the samples that it has scored."""
        return "samples" if file.preprocessing is None else "images"

    # `paring predict`

    def predict(self, file: ShippedFile, given: Sequence[str], tokens: int) -> Iterator[Prediction]:
        """Yield the answer for each input that is `given` on the command line.

        `tokens` is the number of tokens to generate, for a model that writes text.
        """
        # Tasks with other forms of labels run one sample at a time.
        in_batches = self.task.labels in ("class", "mask", "values")
        for names, inputs in inputs_for(file, given, BATCH_SIZE if in_batches else 1):
            answers = self.answers(file, names, file.artifact.predict(inputs))
            for name, answer in zip(names, answers, strict=True):
                yield {"input": name, **answer}

    def answers(self, file: ShippedFile, names: Sequence[str], output: Any) -> list[Prediction]:
        """Return the answer for each sample of a batch. By default the function that `predict.py` uses gives it.

        `paring predict` calls this after it has run the file on a batch.
        """
        answer_for = self.script_for(file.task)[-1]
        # `about` is the metadata in the form that `predict.py` passes to the same function.
        about = {**file.metadata, "file": file.path, "task": file.task}
        arrays = {name: y.numpy() for name, y in output.items()}
        # Refuse plus infinity, and NaN, which fails any comparison. A model may rule a class out with minus infinity.
        if not all((y < np.inf).all() for y in arrays.values()):
            raise ParingError("the model's output is not finite")
        if len(names) == 1:  # the outputs are passed whole, whatever their first axis is
            return [answer_for(names[0], arrays, about)]
        return [
            answer_for(name, {key: y[row : row + 1] for key, y in arrays.items()}, about)
            for row, name in enumerate(names)
        ]

    def picture_of(self, file: ShippedFile, answer: Prediction) -> Callable[[], Image.Image] | None:
        """Return a function that draws the answer, or None if the answer has no picture.

        This changes `answer`: its `mask` or `image` is removed, and a `shape` is put in its place.
        """
        values = answer.pop("mask", answer.pop("image", None))  # removes both, and prefers the mask
        if values is None:
            return None
        values = torch.as_tensor(values)
        answer["shape"] = list(values.shape)
        return partial(picture_of, values, answer["input"])  # the imported function, and not this method

    def in_words(self, file: ShippedFile, answer: Prediction) -> str:
        """Return the line that the terminal shows for an answer."""
        return f"{answer['input']}: {self.phrase(answer)}"

    def phrase(self, answer: Prediction) -> str:
        """Return an answer in a few words, without the name of its input."""
        if "probability" in answer:
            return f"{answer['label']} ({answer['probability']:.1%})"
        if "shape" in answer:
            return f"an image of {answer['shape']}"
        # Show the `value` if there is one, or else everything but the input.
        return json.dumps(answer.get("value", {key: value for key, value in answer.items() if key != "input"}))


class SigmoidHandler(TaskHandler):
    """The handler of a task whose outputs are each a yes or no."""

    def complete(self, settings: PluginConfig, data: Data, dense: DenseLoader, build: Builder) -> Data:
        """Set "probabilities" in `data.task` if the model ends in a sigmoid, so that the scorer applies no second one.

        A run calls this when it has loaded its data, before it compresses.
        """
        if gives_probabilities(build(pretrained=False), data.typical):
            data.task = {**data.task, "probabilities": True}
        return data
