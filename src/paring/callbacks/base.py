"""What all compression callbacks share: the model they act on, their data, and the order of their work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from paring.errors import ParingError
from paring.layers.adoption import uncompiled
from paring.layers.checkpoints import require_same_structure, section_for
from paring.layers.compressed import COMPRESSED_TYPES
from paring.layers.recipe import recipe_of
from paring.layers.running import Inputs


class Stage(IntEnum):
    """The order of one-off work, whatever the order in which the callbacks are listed."""

    TEACHER = 0
    SHRINK = 1
    PRUNE = 2
    REESTIMATE = 3
    FOLD = 4
    QUANTIZE = 5
    AVERAGE = 6


def first_item(batch: Any) -> Inputs:
    if isinstance(batch, Tensor):
        return batch
    if isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
        return batch[0]
    raise ParingError("cannot tell the model's input from a batch; pass inputs=lambda batch: ... to the callback")


def _ignore(*_: object) -> None:
    return None


@dataclass
class Context:
    """The data that one-off work may use. Each part is loaded on first use."""

    train_batches: Callable[[], Iterable[Any]]
    """The calibration sample, augmented as in training."""
    validation_batches: Callable[[int], Sequence[tuple[Tensor, Tensor]]]
    inputs_of: Callable[[Any], Inputs] = first_item
    trains: bool = True
    """Whether any training follows."""
    progress: Callable[[str, int, int], None] = _ignore
    findings: dict[str, Any] = field(default_factory=dict)
    """Sensitivity tables and plans. A scan goes on from a table that it finds here."""
    on_finding: Callable[[str], None] = _ignore

    @cached_property
    def batches(self) -> list[Any]:
        return list(self.train_batches())

    @property
    def inputs(self) -> list[Inputs]:
        return [self.inputs_of(batch) for batch in self.batches]

    @cached_property
    def example(self) -> Inputs:
        for batch in self.train_batches():
            example: Inputs = tree_map_only(Tensor, lambda t: t[:2].clone() if t.dim() else t, self.inputs_of(batch))
            return example
        raise ParingError("the training data has no batch")

    def report(self, name: str, finding: Any) -> None:
        self.findings[name] = finding
        self.on_finding(name)


def _take(loader: Iterable[Any], samples: int, inputs_of: Callable[[Any], Inputs]) -> Iterator[Any]:
    for batch in loader:
        yield batch
        inputs = inputs_of(batch)
        samples -= len(inputs[0] if isinstance(inputs, tuple) else inputs)
        if samples <= 0:
            return


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Every rank, and every restart, draws the same sample, and training's own stream is not disturbed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


class CompressionCallback(Callback):
    """A method. Subclasses do one-off work in `apply` and `finish`, and the rest in Lightning's hooks.

    module   the attribute of the LightningModule to compress; by default its only child with layers, or itself
    inputs   maps a batch to the model's input (a tensor, or a tuple of arguments); by default `batch[0]`
    data     batches for calibration; by default the first `samples` samples of the training loader
    """

    stage: Stage
    model: nn.Module
    context: Context

    def __init__(
        self,
        *,
        module: str | None = None,
        inputs: Callable[[Any], Inputs] | None = None,
        data: Iterable[Any] | None = None,
        samples: int | None = None,
    ) -> None:
        self.shared = {"module": module, "inputs": inputs, "data": data, "samples": samples}

    def attach(self, model: nn.Module, context: Context) -> None:
        """Called in every process, whether the model is fresh or restored."""
        self.model, self.context = model, context

    def apply(self) -> None:
        """Change the model, once, before training."""

    def finish(self) -> None:
        """Change the model, once, after training."""

    def settled(self, trainer: Trainer) -> bool:
        """Whether the model is now as compressed as this method will make it."""
        return True

    def _leads(self, trainer: Trainer) -> bool:
        return methods_of(trainer)[0] is self

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        methods = methods_of(trainer)
        if not self._leads(trainer):
            return
        options = _shared_options(methods)
        model = uncompiled(pl_module.get_submodule(_module_name(pl_module, options.get("module"))))
        if all(getattr(method, "model", None) is model for method in methods):
            return
        model.to(trainer.strategy.root_device)
        with _own_randomness():
            begin(methods, model, _context_from(trainer, pl_module, options, trains=stage == "fit"))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._leads(trainer):
            share_buffers(self.model, trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        # DDP copies rank 0's buffers before a forward pass, so they would differ at the end of each step.
        if self._leads(trainer):
            share_buffers(self.model, trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._leads(trainer) and getattr(pl_module, "finishes_with_fit", True):
            with _own_randomness():
                finish(methods_of(trainer))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        path = next(name for name, module in pl_module.named_modules() if module is self.model)
        checkpoint.setdefault("paring", {}).update(section_for(self.model, f"{path}.".lstrip(".")))
        if isinstance(example := vars(self.context).get("example"), Tensor):  # for `paring export`
            checkpoint["paring"].setdefault("input", {"shape": list(example.shape[1:])})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._leads(trainer):
            require_same_structure(recipe_of(self.model), checkpoint.get("paring", {}).get("recipe", {}))


def methods_of(trainer: Trainer) -> list[CompressionCallback]:
    return [c for c in trainer.callbacks if isinstance(c, CompressionCallback)]  # type: ignore[attr-defined]


def begin(methods: Sequence[CompressionCallback], model: nn.Module, context: Context) -> None:
    """Do the one-off work that the model's recipe does not list as done."""
    applied = recipe_of(model).setdefault("applied", [])
    for method in methods:
        method.attach(model, context)
    for method in sorted(methods, key=lambda method: method.stage):
        if method.state_key not in applied:
            method.apply()
            applied.append(method.state_key)


def finish(methods: Sequence[CompressionCallback]) -> None:
    """In reverse: the averaged weights come in, then they are quantized, then statistics are re-estimated."""
    for method in sorted(methods, key=lambda method: -method.stage):
        method.finish()


def share_buffers(model: nn.Module, trainer: Trainer) -> None:
    """Give every rank rank 0's statistics and ranges."""
    buffers = [b for b in model.buffers() if b.dtype == torch.float32] if trainer.world_size > 1 else []
    if buffers:
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        torch.distributed.broadcast(flat, 0)
        for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(part.reshape(buffer.shape))


def _shared_options(methods: Sequence[CompressionCallback]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for method in methods:
        for key, value in method.shared.items():
            if value is not None and options.setdefault(key, value) is not value and options[key] != value:
                raise ParingError(f"the callbacks disagree on {key}=; give it to one of them only")
    return options


def _module_name(pl_module: LightningModule, given: str | None) -> str:
    if given is not None:
        return given
    kinds = tuple(COMPRESSED_TYPES)
    owners = [(n, c) for n, c in pl_module.named_children() if any(isinstance(m, kinds) for m in c.modules())]
    if len(owners) == 1 and not isinstance(owners[0][1], (*kinds, nn.ModuleList, nn.ModuleDict)):
        return owners[0][0]
    if type(pl_module).forward is LightningModule.forward:
        raise ParingError("give the LightningModule a forward, or name the attribute to compress with module=")
    return ""


def _context_from(trainer: Trainer, pl_module: LightningModule, options: dict[str, Any], trains: bool) -> Context:
    inputs_of = options.get("inputs", first_item)

    def loader(*loops: Any) -> Iterable[Any]:
        # Lightning has no public way to reach the loaders as early as `setup`, where surgery must happen.
        for source in (loop._data_source for loop in loops):
            if source.is_defined():
                found = source.dataloader()
                return found[0] if isinstance(found, list) and hasattr(found[0], "dataset") else found  # type: ignore[no-any-return]
        raise ParingError("this method needs data, but the trainer has no such loader; pass data= to the callback")

    def train_batches() -> Iterable[Any]:
        # Outside `fit` the data serves to find the structure, and a checkpoint gives the numbers.
        loops = [trainer.fit_loop] if trains else [trainer._active_loop]
        return _take(options["data"] if "data" in options else loader(*loops), options.get("samples", 1024), inputs_of)

    def validation_batches(samples: int) -> list[tuple[Tensor, Tensor]]:
        loop = trainer.fit_loop.epoch_loop.val_loop if trains else trainer._active_loop
        return [(inputs_of(batch), batch[1]) for batch in _take(loader(loop), samples, inputs_of)]

    return Context(train_batches, validation_batches, inputs_of, trains and trainer.max_epochs != 0)


def steps_per_epoch(trainer: Trainer) -> int:
    if trainer.num_training_batches == float("inf"):
        raise ParingError("a schedule in epochs needs a training loader with a length, or limit_train_batches")
    return -(-int(trainer.num_training_batches) // trainer.accumulate_grad_batches)


def total_steps(trainer: Trainer) -> int:
    total = trainer.estimated_stepping_batches
    if not 0 <= total < float("inf"):
        raise ParingError("a schedule needs a training of known length; set max_epochs or max_steps")
    return int(total)
