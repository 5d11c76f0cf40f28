"""The workload of the live objects that are passed to `paring.compress`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from paring.config.schema import Config
from paring.data.batches import Data, first_samples
from paring.data.given import Loaders, loaders_for
from paring.data.loaders import LoaderData
from paring.errors import ParingError
from paring.graph.axes import BATCH, batch_axes
from paring.graph.blocks import sparing_the_outside
from paring.graph.calls import call, copy_of, evaluating, placed
from paring.graph.inputs import by_name
from paring.graph.loaders import Reading, reading_of
from paring.graph.trees import first_tensor, map_tensors, tensors_in
from paring.layers.adoption import uncompiled
from paring.layers.compressed import compressed_layers
from paring.models.hugging_face import refuse_generation
from paring.models.language_models import as_language_model, require_as_configured
from paring.reports.terminal import Bars
from paring.run.given_earlier import CallOfFormat1
from paring.run.given_labels import task_for
from paring.run.given_results import language_digest, results_digest, tensors_digest
from paring.run.given_texts import are_pairs, are_texts, given_texts, given_windows
from paring.run.workload import Workload
from paring.scoring.logits import logits_of, usual_class_axis
from paring.scoring.scorer import Scorer
from paring.system.progress import Progress
from paring.tasks import imitates
from paring.tasks.detection import source as detection
from paring.tasks.detection.detectors import as_detector
from paring.tasks.embedding.objects import from_object, stated_length

_COMPARED = 8  # samples, on which a model is known again
_READ_AS = {"embedding": "fidelity", "multilabel": "regression", "token_classification": "custom"}
"""For these tasks, the one whose labels have the same form."""


def _as_plain_module(module: nn.Module) -> None:
    """Give an `fx.GraphModule` an ordinary class, since a copy of one loses the attributes that Paring gives it."""
    if isinstance(module, fx.GraphModule):
        forward = type(module).forward
        for key in ("_graph", "_code", "_lineno_map", "meta"):
            vars(module).pop(key, None)
        object.__setattr__(module, "__class__", type(type(module).__name__, (nn.Module,), {"forward": forward}))


def own_copy(model: nn.Module) -> nn.Module:
    """Return a plain copy of the caller's model on the CPU, outside any wrapper for compiling or for devices."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ParingError(f"`model` must be an nn.Module with a forward in Python, but is a {type(model).__name__}")
    while isinstance(model := uncompiled(model), nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if type(model).__module__.startswith("ultralytics") and hasattr(model, "predictor"):  # whose train() is a command
        model = model.get_submodule("model")
    if type(model).__module__.startswith("transformers") and hasattr(model, "generate"):
        refuse_generation(model.config, type(model).__name__)
    if compressed_layers(model):
        raise ParingError("`model` is compressed already; pass the dense one, or start=FOLDER to go on from a run")
    try:
        copy = copy_of(model).cpu()
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise ParingError(f"Paring works on a copy of `model`, but copy.deepcopy fails on it: {error}") from error
    copy.zero_grad()
    for module in copy.modules():
        _as_plain_module(module)
    if not any(parameter.requires_grad for parameter in copy.parameters()):  # as for inference
        for parameter in (parameter for parameter in copy.parameters() if parameter.is_floating_point()):
            parameter.requires_grad_()
    return copy.train()


@dataclass
class Given:
    """A source of the workload. `model` is Paring's own copy; the other fields are `paring.compress`'s arguments."""

    model: nn.Module
    data: Any
    val: Any = None
    test: Any = None
    inputs: Callable[[Any], Any] | None = None
    labels: Callable[[Any], Any] | None = None
    task: Scorer | None = None
    tokenizer: Any = None
    decode: Callable[[Any], Any] | None = None
    earlier: CallOfFormat1 | None = None
    """What an earlier release has left in the folder, if the call goes on from that."""
    workload: Workload | None = None
    digests: dict[str, str] | None = None

    def __call__(self, config: Config, progress: Progress, started: object = None) -> Workload:
        """Read the data only the first time, since it may be a generator."""
        if self.workload is None and config["task"]["kind"] == "causal_lm":
            data: Data = given_windows(self.model, self._splits(), self.tokenizer, config["data"])
            require_as_configured(self.model)
            sparing_the_outside(as_language_model(self.model), config["blocks"]["also"])
            self.workload = Workload(data, self.build)
        elif self.workload is None:
            self.model.float()
            self.workload = Workload(self._data(config, progress), self.build, self.task)
        return self.workload

    def build(self, pretrained: bool) -> nn.Module:
        return copy_of(self.model)

    def _splits(self) -> dict[str, Any]:
        given = {"train": self.data, "val": self.val, "test": self.test}
        return {split: part for split, part in given.items() if part is not None}

    def _reading(self, batch: Any) -> Reading:
        inputs, labels = self.inputs, self.labels
        found = (lambda batch: (inputs(batch), None)) if inputs else reading_of(self.model, batch)
        return lambda batch: (found(batch)[0], labels(batch)) if labels else found(batch)

    def results(self, config: Config) -> dict[str, str]:
        """Return digests of the model's tensors, and of what it and the caller's task compute on some samples.

        The second one's key names the data, so that other data is not taken for another model.
        """
        if self.digests is None:
            data = self(config, Bars(enabled=config["trainer"]["enable_progress_bar"])).data
            batch = next(first_samples(data.evaluation("val"), _COMPARED))
            if config["task"]["kind"] == "causal_lm":
                digest = language_digest(self.build(True), batch[0]["input_ids"])
            else:
                digest = results_digest(self.model, self.task, batch)
            self.digests = {"tensors": tensors_digest(self.model), f"results on {data.fingerprint}": digest}
            if self.earlier is not None:
                self.earlier.require_same_model(self.build, data)
        return self.digests

    def _with_boxes(self, loaders: Loaders, progress: Progress) -> Data:
        def read(batch: Any, size: Sequence[int] | None) -> tuple[Tensor, Any]:
            images, targets = (self.inputs(batch), None) if self.inputs else detection.parts_of(batch)
            return detection.read_batch(images, self.labels(batch) if self.labels else targets, size)

        images, first = read(next(iter(loaders.loaders["test"])), None)
        size, names = (
            images.shape[2:],
            getattr(self.model, "names", getattr(getattr(self.model, "config", None), "id2label", {})),
        )
        as_detector(self.model, detection.decoder_for(self.model, size, self.decode, first=0))
        data = LoaderData(loaders, progress=progress, task="custom", reading=lambda batch: read(batch, size))
        data.task, data.classes = (
            {"kind": "detection", "unlabelled": "boxes" not in first["truths"][0]},
            list(names.values()),
        )
        data.class_counts = {split: [0] * len(data.classes) for split in data.class_counts}
        data.cut, data.preprocessing = loaders.cut, {"defined_by": "the caller"}
        return data

    def _data(self, config: Config, progress: Progress) -> Data:
        kind, settings = config["task"]["kind"], config["data"]
        if (library := from_object(self.model)) is not None:
            self.model, kind = library.module, "embedding" if kind == "auto" else kind
            self.tokenizer = self.tokenizer or library.tokenizer
            settings = {**settings, "max_length": settings["max_length"] or stated_length(library.max_length)}
        if are_texts(self.data) or are_pairs(self.data):
            texts = given_texts(self.model, self._splits(), self.tokenizer, settings, kind, library)
            if library is not None:
                library.require_same_answers(texts.encoder, self.data)
            return texts
        loaders = loaders_for(self.data, self.val, self.test, settings, whole_batches=self.earlier is not None)
        if kind == "detection":
            return self._with_boxes(loaders, progress)
        first = next(iter(loaders.loaders["test"]))
        batch = map_tensors(lambda _, x: x.float() if x.dtype == torch.float64 else x, first)
        inputs, labels = (reading := self._reading(batch))(batch)
        if self.inputs and not self.labels and kind == "auto" and len(tensors_in(batch)) > len(tensors_in(inputs)):
            raise ParingError(
                "`inputs` is given without `labels`, and the batches hold more than the inputs. Add labels=lambda "
                "batch: ... to score by them, or task='fidelity' to compare with the model's own outputs"
            )
        try:
            with evaluating(self.model):
                output = call(self.model, inputs)
        except Exception as error:  # the forward is the user's code
            raise ParingError(f"the model does not run on what `inputs` returns: {error}") from error
        _require_samples_first(self.model, inputs, labels, output)
        if kind == "auto":
            kind = "custom" if self.task else task_for(self.model, inputs, labels, output)
        if kind in ("classification", "segmentation", "multilabel", "token_classification"):
            loaders.num_classes = len(_classes_in(output))
            names = getattr(getattr(self.model, "config", None), "id2label", {}).values()
            fitting = (list(c) for c in (loaders.classes, names) if c is not None and len(c) == loaders.num_classes)
            loaders.classes = next(fitting, None)
        read_as: str = _READ_AS.get(kind) or kind
        data = LoaderData(loaders, progress=progress, task=read_as, reading=reading)
        if read_as != kind:
            ranks = kind == "embedding" and logits_of(output)[0].numel() == 1
            data.task = {"kind": kind, **({"metric": "rank" if ranks else "neighbours"} if kind == "embedding" else {})}
            data.classes = data.classes if kind == "embedding" else loaders.classes or _classes_in(output)  # type: ignore[assignment]
            data.class_counts = {split: [0] * len(data.classes) for split in data.class_counts}
        if kind == "binary" and logits_of(output)[0].numel() > 1:
            data.task = {**data.task, "metric": "iou"}
        given = tensors_in(by_name(self.model, inputs))
        if list(given) != [("x",)] and all(len(path) == 1 for path in given) and not isinstance(inputs, dict):
            data.input_names = [str(path[0]) for path in given]
        data.cut, data.preprocessing = loaders.cut, {"defined_by": "the caller"}
        if "test" in data.cut and not imitates(data.task):
            data.notes.append(
                "The test samples were set aside from `data`. If the model was trained on them, both scores read too "
                "high; pass samples that it has not seen as `test`."
            )
        return data


def _require_samples_first(model: nn.Module, inputs: Any, labels: Any, output: Any) -> None:
    """Refuse inputs whose first axis is time, or a graph's nodes. Splits, counts and calibration take it apart."""
    first = first_tensor(inputs)
    others = [tensor for tensor in tensors_in([labels, output]).values() if tensor.dim()]
    named = batch_axes(model, placed(model, inputs)).named[0]
    is_second = named.get(1) == BATCH and first.shape[1] > 1
    if is_second or (len(first) > 1 and others and not any(len(tensor) % len(first) == 0 for tensor in others)):
        raise ParingError(
            f"the first axis of the input {tuple(first.shape)} does not count the samples. Wrap the model in one that "
            "takes the batch first, as with batch_first=True, or x[0] for one sample at a time"
        )


def _classes_in(output: Any) -> list[str]:
    logits: Tensor = logits_of(output)
    return [str(index) for index in range(logits.shape[usual_class_axis(logits)])]
