"""The data that a method's one-off work may use, and how to find it in a user's Trainer.

One-off work is what a compression method does once, outside the training steps, such as calibration or choosing masks.
A `Spool` is a sequence of batches that moves to disk when it grows large.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from paring.callbacks.options import Keywords
from paring.errors import ParingError, warn
from paring.graph.calls import device_of, evaluating
from paring.graph.inputs import Batch, Inputs, signature_of
from paring.graph.loaders import label_key_in
from paring.graph.spool import Spool
from paring.graph.trees import Call, Targets, first_tensor, map_tensors
from paring.layers.gradients import Evidence
from paring.scoring.classes import ClassScorer
from paring.scoring.scorer import Scorer, batch_loss
from paring.system.files import PlainData
from paring.system.progress import OccasionalLines, Progress

JUDGED_SAMPLES = 128
_DEFAULT_SAMPLES = 1024  # for calibration, unless a callback gives `samples`
WeightSource = Callable[[nn.Module], Mapping[str, Tensor]]
"""A function that takes a model, and returns other weights of the same names and shapes."""


def first_item(batch: Any) -> Inputs:
    """Return the batch, or its first item, as the model's input."""
    first = batch[0] if isinstance(batch, list | tuple) else batch
    if not isinstance(first, Tensor):
        raise ParingError("cannot tell the model's input from a batch; pass inputs=lambda batch: ... to the callback")
    return first


def labels_of(batch: Any) -> Any:
    """Return the batch's second item, or its entry under one of the usual keys for labels."""
    labels = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
    if isinstance(batch, Mapping):
        labels = batch.get(label_key_in(batch))
    if not isinstance(labels, Tensor | Targets):
        raise ParingError("this needs batches of (input, labels), or dicts with the key 'labels'")
    return labels


def first_batches(batches: Iterable[Any], samples: int) -> Iterator[Any]:
    """Yield whole batches until they hold at least `samples` samples in all."""
    for batch in batches:
        yield batch
        samples -= len(first_tensor(batch))
        if samples <= 0:
            return


@dataclass
class Context:
    """Holds the data and the services that a method's one-off work may use. Each part is loaded on first use."""

    train_batches: Callable[[], Iterable[Any]]
    """A function that gives the calibration batches, augmented as in training."""
    validation_batches: Callable[[int], Sequence[Batch]]  # takes the number of samples that are wanted
    inputs_of: Callable[[Any], Inputs] = first_item  # takes a batch, and returns the model's input
    trains: bool = True
    """Whether any training follows."""
    progress: Progress = field(default_factory=OccasionalLines)
    findings: PlainData = field(default_factory=dict)
    """What methods have reported, by name: tables of each layer's sensitivity, and plans made from those.

    A sensitivity scan goes on from an unfinished table that it finds here.
    """
    on_finding: Callable[[str], None] = lambda name: None  # `report` calls this with the finding's name
    task: Scorer = field(default_factory=ClassScorer)  # the task's loss and metric
    scratch: Path | None = None
    """Where large samples wait on disk; by default the system's temporary folder."""
    weight_bytes: Callable[[nn.Module, Collection[str], float], float] | None = None
    """A function that returns how many bytes a size budget leaves for the weights of some layers.

    Its arguments are the model with 8-bit weights, the names of those layers, and the budget.
    """
    number_format: Callable[[nn.Module], None] | None = None
    """A function that quantizes a copy of the model in place, as the final one will be, well enough to time it."""
    float_input_layers: Callable[[nn.Module], Collection[str]] = lambda model: ()
    """A function that names the layers in which rounding the input gains no time, as the task knows."""
    prunes: bool = False
    """Whether a method gives the model masks."""
    judged_samples: int = JUDGED_SAMPLES
    """The number of samples on which a method measures how a change moves the model's outputs."""
    seed: int = 0
    initial_weights: WeightSource | None = None
    """A function that gives the weights from which a model was trained. If None, the model counts as untrained."""
    new_weights: WeightSource | None = None
    """A function that draws untrained weights with another seed. If None, each layer's `reset_parameters` does."""
    test: Callable[[nn.Module], PlainData] | None = None
    """A function that scores the model as it now is, for a method that reports a result after each round."""

    @cached_property
    def batches(self) -> Sequence[Any]:
        """Return the calibration batches, with their labels."""
        return Spool(self.train_batches(), self.scratch)

    @cached_property
    def inputs(self) -> Sequence[Inputs]:
        """Return the model's input for each calibration batch."""
        # Reuse `batches` if they have been loaded, but do not load and keep them just for this.
        return Spool(map(self.inputs_of, vars(self).get("batches") or self.train_batches()), self.scratch)

    @cached_property
    def example(self) -> Inputs:
        """Return an input to trace the model with, which comes from the first batch.

        If the input is one tensor, it is cut to two samples.
        """
        for batch in self.train_batches():
            inputs = self.inputs_of(batch)
            # Several arguments are kept whole, since some of them may have no batch dimension.
            example = inputs[:2] if isinstance(inputs, Tensor) else inputs
            return map_tensors(lambda _, tensor: tensor.clone(), example)  # type: ignore[no-any-return]
        raise ParingError("the training data has no batch")

    @property
    def evidence(self) -> Evidence:
        """Return what pruning scores may be computed from: the inputs, the labelled batches, and the loss function."""
        return Evidence(lambda: self.inputs, self._labelled, partial(batch_loss, self.task), seed=self.seed)

    def _labelled(self) -> Iterator[Batch]:
        return ((self.inputs_of(batch), labels_of(batch)) for batch in self.batches)

    def report(self, name: str, finding: Any) -> None:
        """Keep a result under `name` in `findings`, and announce it to `on_finding`."""
        self.findings[name] = finding
        self.on_finding(name)


class _Reached(BaseException):
    """Carries the model's arguments out of the user's step. An `except Exception` in that step cannot catch it."""


def _observed_inputs(pl_module: LightningModule, model: nn.Module, step: str, batch: Any) -> Inputs:
    """Return the input that the user's `step` passes to the model, so that any preprocessing in it is included.

    The step is run on `batch`, and is stopped when it calls the model.
    """

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # An input is a `Call` if it has keywords, a tensor if that is the only argument, and otherwise a tuple.
        bound = signature_of(module).bind(*args, **kwargs)
        if bound.kwargs:
            raise _Reached(Call(*bound.args, **bound.kwargs))
        is_one_tensor = len(bound.args) == 1 and isinstance(bound.args[0], Tensor)
        raise _Reached(bound.args[0] if is_one_tensor else bound.args)

    function = getattr(pl_module, step)
    try:
        # The 0 is `batch_idx`, which is left off for a step that does not take it.
        arguments = (batch, 0)[: len(inspect.signature(function).parameters)]
        with model.register_forward_pre_hook(stop, with_kwargs=True), evaluating(pl_module):
            function(*arguments)
        reason = "it never calls that module"
    except _Reached as reached:
        inputs: Inputs = reached.args[0]
        return inputs
    except Exception as error:  # the step may need what only a running fit has, such as its optimizers
        reason = f"{type(error).__name__}: {error}"
    warn(f"{step} did not show the compressed module's input ({reason}), so it gets batch[0]; or pass inputs=")
    return first_item(batch)


def context_from(trainer: Trainer, pl_module: LightningModule, model: nn.Module, options: Keywords) -> Context:
    """Return the context for a user's own Trainer. `options` may have the keys `inputs`, `data` and `samples`."""

    def take(loader: Iterable[Any], samples: int) -> Iterator[Any]:
        """Yield batches until they hold `samples` samples, moved to the device by the module's own hooks."""
        for batch in first_batches(map(pl_module._on_before_batch_transfer, loader), samples):
            yield pl_module._apply_batch_transfer_handler(batch, device_of(model))

    def loader_of(loop: Any, name: str) -> Any:
        """Return the data loader of one of Lightning's loops. `name` is what an error calls it."""
        # Lightning has no public way to reach the loaders as early as `setup`, where the model is changed.
        if not loop._data_source.is_defined():
            raise ParingError(f"this method needs a {name} loader")
        loader = loop._data_source.dataloader()
        # Of a list of loaders, take the first. Any other list is itself a list of batches.
        return loader[0] if isinstance(loader, list) and hasattr(loader[0], "dataset") else loader

    def inputs_in(step: str) -> Callable[[Any], Any]:
        """Return the function that maps a batch to the model's input, as the module's method `step` does."""
        return options.get("inputs") or partial(_observed_inputs, pl_module, model, step)

    def train_batches() -> Iterable[Any]:
        loader = options["data"] if "data" in options else loader_of(trainer.fit_loop, "training")
        return take(loader, options.get("samples", _DEFAULT_SAMPLES))

    def validation_batches(samples: int) -> Sequence[Batch]:
        loader = loader_of(trainer.fit_loop.epoch_loop.val_loop, "validation")
        return Spool((inputs_in("validation_step")(batch), labels_of(batch)) for batch in take(loader, samples))

    return Context(train_batches, validation_batches, inputs_in("training_step"), trains=trainer.max_epochs != 0)
