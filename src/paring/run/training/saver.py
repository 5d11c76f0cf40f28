"""Saving `last.ckpt` at the moments from which training resumes exactly."""

import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import CheckpointIO
from torch.utils._pytree import tree_leaves

from paring.callbacks.base import SavedState
from paring.config.schema import CheckpointConfig
from paring.errors import HopelessError, ParingError
from paring.layers.checkpoints import ParingSection, read_checkpoint, section_for, write_checkpoint
from paring.run.processes.process import SIGNALS, Interrupted
from paring.run.training.monitor import Monitor

# The types, besides tensors, that `torch.load` accepts with `weights_only=True`.
_PLAIN = (bool, int, float, complex, str, bytes, set, torch.dtype, torch.device, type(None))


class AtomicCheckpointIO(CheckpointIO):
    """Writes a checkpoint whole or not at all, and refuses one that has diverged or would not load weights-only.

    Lightning's own writes are not atomic across file systems, and it swallows permission errors.
    """

    def save_checkpoint(self, checkpoint: SavedState, path: Any, storage_options: Any = None) -> None:
        for name, tensor in checkpoint["state_dict"].items():
            if tensor.is_floating_point() and tensor.isnan().any():
                raise HopelessError(f"training has diverged: {name} has become NaN. Lower the learning rate.")
        for name, state in checkpoint.get("callbacks", {}).items():
            for leaf in tree_leaves(state):
                if type(leaf) not in _PLAIN and not isinstance(leaf, torch.Tensor):
                    raise ParingError(
                        f"the state of {name} holds a {type(leaf).__name__}; keep to tensors and plain data"
                    )
        write_checkpoint(cast(Any, checkpoint), Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> SavedState:
        return dict(read_checkpoint(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Saver(Checkpoint):
    """Saves the checkpoint after each epoch, and within an epoch at the intervals that `settings` gives.

    After a signal it saves, and then raises `Interrupted`. `extras` are copied into the checkpoint's `paring` section.
    Two of its entries are then brought up to date: the recipe, which says how the model is compressed, and `trained`,
    which says whether the training has ended.
    """

    def __init__(self, path: Path, extras: ParingSection, monitor: Monitor, settings: CheckpointConfig) -> None:
        self.path = path
        self.extras = extras
        self.training_clock = monitor
        self.every_seconds = settings.every_seconds or float("inf")
        self.every_steps = settings.every_steps or 0  # 0 means that steps never make a save due

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.saved_at = time.monotonic()
        SIGNALS.deferred = True  # a signal is now only noted in `SIGNALS.pending`, until a checkpoint can be saved
        SIGNALS.install()  # this replaces Lightning's handler, which saves nothing and exits with status 0

    def _save_if_due(self, trainer: Trainer, due: bool) -> None:
        """Save if a save is due on any rank, or any rank has had a signal. After a signal, stop every rank."""
        signal = SIGNALS.pending  # the number of a signal such as SIGTERM that has come, or 0
        due = due or time.monotonic() - self.saved_at > self.every_seconds
        if trainer.world_size > 1:
            shared = torch.tensor([signal, int(due)], device=trainer.strategy.root_device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            signal, due = shared.tolist()
        if signal or due:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
            self.training_clock.restart_clock()  # the time of saving does not count as training
        if signal:
            raise Interrupted(signal)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        optimizer_has_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        is_last_batch = batch_idx + 1 >= trainer.num_training_batches or trainer.global_step == trainer.max_steps
        if optimizer_has_stepped and not is_last_batch:  # the last batch is saved at the epoch's end, after validation
            self._save_if_due(trainer, due=self.every_steps != 0 and trainer.global_step % self.every_steps == 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer, due=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save once more if there is a callback of the user's, which may have changed the weights in this hook."""
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        if any(not type(callback).__module__.startswith("paring.") for callback in callbacks):
            self._save_if_due(trainer, due=True)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: SavedState) -> None:
        section = checkpoint.setdefault("paring", {})
        # `section_for` gives the recipe, and the prefix that the model's tensors have in the `state_dict`.
        section.update(self.extras, **section_for(pl_module.get_submodule("model"), "model."))
        section["trained"] = trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches
