"""An exponential moving average of the weights, which evaluation and the export use."""

from copy import deepcopy
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from paring.callbacks.base import CompressionCallback, SavedState
from paring.callbacks.order import Stage
from paring.graph.trees import NamedTensors
from paring.layers.sync import averaged_tensors, blend, decay_with_warmup
from paring.methods.ema import EmaOptions


class EMA(CompressionCallback[EmaOptions]):
    """Keeps a moving average of the raw weights and the BN statistics, which is updated after each optimizer step.

    The model's current masks and ranges apply to the averaged weights too. The average replaces the weights during
    validation, and for good when training ends.
    """

    stage = Stage.AVERAGE  # its place in the order in which the methods act
    declared = EmaOptions  # the class of `self.options`
    positional = ("decay",)  # the option that may be passed without a keyword

    def prepare(self) -> None:  # called at the end of `__init__`
        self.average: NamedTensors = {}
        self.live: NamedTensors = {}  # the weights being trained, which wait here while the average is evaluated

    def _load(self, tensors: NamedTensors) -> None:
        """Copy these values into the model, if there are any."""
        if tensors:
            blend(tensors, averaged_tensors(self.model), decay=0)  # a decay of 0 keeps none of the old values

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.tensors = averaged_tensors(self.model)  # the model's own tensors that are averaged, and not copies
        average = self.average or deepcopy(self.tensors)  # a resumed training has loaded its average already
        self.average = {name: average[name].to(tensor.device) for name, tensor in self.tensors.items()}
        self.step = trainer.global_step  # the step at which the average was last updated

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step > self.step:  # with gradient accumulation, not every batch ends in a step
            decay = decay_with_warmup(self.options.decay, self.step) if self.options.warmup else self.options.decay
            blend(self.tensors, self.average, decay)  # average = decay * average + (1 - decay) * tensors
            self.step = trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.average:
            self.live = deepcopy(averaged_tensors(self.model))
            self._load(self.average)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._load(self.live)
        self.live = {}

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def finish(self) -> None:  # called once, after training
        self._load(self.average)
        self.average = {}

    def state_dict(self) -> SavedState:
        return {"average": self.average}

    def load_state_dict(self, state_dict: SavedState) -> None:
        self.average = deepcopy(state_dict["average"])

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: SavedState) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        # Whatever is stored as "evaluated" replaces the trained tensors when the checkpoint is evaluated or exported.
        checkpoint["paring"]["evaluated"] = self.average
