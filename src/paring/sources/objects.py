"""The model and the data that are passed to `paring.compress`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paring.config.schema import DataConfig
from paring.data.given import Loaders, loaders_for
from paring.errors import ParingError
from paring.graph.axes import BATCH, batch_axes
from paring.graph.calls import call, evaluating, placed
from paring.graph.loaders import Reading, reading_of
from paring.graph.trees import first_tensor, map_tensors, tensor_list, tensors_in
from paring.models import hugging_face
from paring.plugins.task import LabelForm
from paring.scoring.scorer import Scorer
from paring.sources.label_forms import form_for
from paring.sources.library_models import as_library_model

Extractor = Callable[[Any], Any]
"""A caller's function that takes something out of a batch, or out of the model's output."""


def are_texts(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and all(isinstance(text, str) for text in data)


def are_pairs(data: Any) -> bool:
    """Return whether `data` is a list or a tuple of pairs of texts."""
    return isinstance(data, list | tuple) and len(data) > 0 and all(are_texts(p) and len(p) == 2 for p in data)


@dataclass
class FirstBatch:
    """One test batch, with the model's output for it. `reading` is the function that split it into inputs and labels.

    `has_unread_parts` says that the batch has tensors besides those in `inputs`.
    """

    reading: Reading
    inputs: Any
    labels: Any
    output: Any
    has_unread_parts: bool


@dataclass
class Objects:
    """Holds what a caller passes. The fields up to `decode` are the arguments of `paring.compress`.

    `model` is Paring's own copy. A model of sentence-transformers is wrapped in a plain module, and `library` then
    describes the original. For any other model, `library` is None.
    """

    model: nn.Module
    data: Any
    val: Any = None
    test: Any = None
    inputs: Extractor | None = None
    labels: Extractor | None = None
    scorer: Scorer | None = None
    tokenizer: Any = None
    decode: Extractor | None = None
    whole_batches: bool = False
    """Whether batches stay whole when a long list of them is divided into the training, validation and test splits."""

    def __post_init__(self) -> None:
        self._loaders: Loaders | None = None
        self._first_batch: FirstBatch | None = None
        self.library = as_library_model(self.model)
        if self.library is not None:
            self.model = self.library.module
            self.tokenizer = self.tokenizer or self.library.tokenizer

    @property
    def splits(self) -> dict[str, Any]:
        """The data that was given, by its split."""
        by_split = {"train": self.data, "val": self.val, "test": self.test}
        return {split: data for split, data in by_split.items() if data is not None}

    @property
    def has_texts(self) -> bool:
        return are_texts(self.data) or are_pairs(self.data)

    @property
    def model_config(self) -> Any:
        """The configuration of a model of transformers, or None."""
        return getattr(self.model, "config", None)

    @property
    def output_names(self) -> list[str]:
        """The names that the model gives its classes, if it has any."""
        if self.library is not None and self.library.is_cross_encoder:
            return list(self.library.original.config.id2label.values())
        return list(getattr(self.model_config, "id2label", {}).values())

    def loaders(self, settings: DataConfig) -> Loaders:
        """Return the three splits. They are made only the first time, since the data may be a generator."""
        if self._loaders is None:
            self._loaders = loaders_for(self.data, self.val, self.test, settings, whole_batches=self.whole_batches)
        return self._loaders

    def _reading(self, batch: Any) -> Reading:
        """Return the function that takes a batch apart into inputs and labels.

        It uses the caller's functions `inputs` and `labels` where they are given. The rest is worked out from `batch`.
        """
        get_inputs = self.inputs
        get_labels = self.labels
        # A reading returns (inputs, labels). With the caller's `inputs`, labels come only from `labels`.
        reading = (lambda batch: (get_inputs(batch), None)) if get_inputs else reading_of(self.model, batch)
        if get_labels is None:
            return reading
        return lambda batch: (reading(batch)[0], get_labels(batch))

    def first_batch(self, settings: DataConfig) -> FirstBatch:
        """Find out how the model takes a batch, and run it on one. The first call converts the model to float32."""
        if self._first_batch is None:
            batch = next(iter(self.loaders(settings).loaders["test"]))
            batch = map_tensors(lambda _, x: x.float() if x.dtype == torch.float64 else x, batch)
            self.model.float()
            reading = self._reading(batch)
            inputs, labels = reading(batch)
            try:
                with evaluating(self.model):
                    output = call(self.model, inputs)
            except Exception as error:  # the forward is the user's code
                raise ParingError(f"the model does not run on what `inputs` returns: {error}") from error
            _require_samples_first(self.model, inputs, labels, output)
            has_unread_parts = len(tensors_in(batch)) > len(tensors_in(inputs))
            self._first_batch = FirstBatch(reading, inputs, labels, output, has_unread_parts)
        return self._first_batch

    def refuse_encoder_decoder(self) -> None:
        """Refuse a model that needs both an encoder and a decoder to generate, and so has no one forward pass."""
        if type(self.model).__module__.startswith("transformers") and hasattr(self.model, "generate"):
            hugging_face.refuse_encoder_decoder(self.model_config, type(self.model).__name__)

    def label_form(self, settings: DataConfig) -> LabelForm:
        """Return what kind of label a sample has, such as "class" or "mask".

        It is "any" if the caller has given a scorer, which gets the labels as they come.
        """
        self.refuse_encoder_decoder()
        if self.has_texts:
            return "none"
        first = self.first_batch(settings)
        if self.inputs and not self.labels and first.has_unread_parts:  # labels must never be dropped unnoticed
            raise ParingError(
                "`inputs` is given without `labels`, and the batches hold more than the inputs. Add labels=lambda "
                "batch: ... to score by them, or task='fidelity' to compare with the model's own outputs"
            )
        return "any" if self.scorer else form_for(self.model, first.inputs, first.labels, first.output)


def _require_samples_first(model: nn.Module, inputs: Any, labels: Any, output: Any) -> None:
    """Refuse inputs whose first axis does not count the samples, but for instance time steps or a graph's nodes.

    Splitting, counting and calibration all take batches apart along that axis.
    """
    first_input = first_tensor(inputs)
    results = [tensor for tensor in tensor_list([labels, output]) if tensor.dim()]  # a scalar has no length
    # The names of the first input's axes, by their positions. They are found by running the model at other sizes.
    axis_names = batch_axes(model, placed(model, inputs)).named[0]
    batch_is_second = axis_names.get(1) == BATCH and first_input.shape[1] > 1
    # If the first axis counted the samples, the length of some label or output would be a multiple of it.
    length = len(first_input)
    fits_no_result = length > 1 and len(results) > 0 and all(len(tensor) % length != 0 for tensor in results)
    if batch_is_second or fits_no_result:
        raise ParingError(
            f"the first axis of the input {tuple(first_input.shape)} does not count the samples. Wrap the model in one "
            "that takes the batch first, as with batch_first=True, or x[0] for one sample at a time"
        )
