"""The LightningModule with which a run trains its model.

Compression methods act from outside, as callbacks. The loss and the metric come from `task`, a `Scorer`. Its
`statistics` are sums over a batch, which add up over batches and ranks, and its `scores` turns them into the metric.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paring.callbacks.base import SavedState
from paring.callbacks.lengths import steps_per_epoch
from paring.errors import HopelessError, NothingScoredError
from paring.graph.inputs import Batch, Inputs, as_call
from paring.graph.trees import map_tensors
from paring.layers.compressed import CompressedLayer
from paring.layers.quantizers.tensors import Quantizer
from paring.layers.watching import output_shapes
from paring.records.summaries import Figures
from paring.run.training.compilation import Losses, Step, compiled_step
from paring.run.training.optimization import Optimization
from paring.scoring.classes import ClassScorer
from paring.scoring.scorer import Scorer
from paring.system.allocator import restore_after_limit

LossTerm = Callable[[Tensor, Any, Inputs], Tensor]
"""Maps the loss so far, the model's output and its input to the whole loss."""


@contextmanager
def _allowing_batch_of_one(model: nn.Module, inputs: Inputs, target: Any) -> Iterator[None]:
    """In a batch of one, make each norm that cannot compute a variance use its running statistics."""
    norms: list[nn.Module] = []
    if len(target) == 1:
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]
    if norms:  # keep those that would see only one value for each channel
        norms = [norm for norm, shape in output_shapes(model, inputs, norms) if shape[2:].numel() == 1]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


def set_training_mode(model: nn.Module, task: Scorer) -> None:
    """Put the model in training mode.

    Some tasks train the model to give the outputs that the dense model gives in evaluation mode. The model then stays
    in evaluation mode too, and only its quantizers and compressed layers are put in training mode.
    """
    model.train(not getattr(task, "imitates_evaluation", False))
    for module in model.modules():
        if isinstance(module, Quantizer | CompressedLayer):
            module.training = True


class TrainingModule(LightningModule):
    """Trains `model` on its task's loss, with any `extra_loss` of the methods, and logs its validation scores.

    `layout` is the memory format that the inputs are given. With `compiled`, the step goes through `torch.compile`.
    `fixed_shapes` says that the inputs' shapes do not vary, so that the step can be replayed from a CUDA graph.
    """

    finishes_with_fit = False
    """Tells the compression callbacks not to do their final work when the fit ends.

    The caller has them do it later, after it has saved the state from which training could go on.
    """

    def __init__(
        self,
        model: nn.Module,
        optimization: Optimization,
        *,
        extra_loss: LossTerm | None = None,
        layout: torch.memory_format = torch.contiguous_format,
        compiled: bool = False,
        fixed_shapes: bool = False,
        task: Scorer | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.optimization = optimization
        self.extra_loss = extra_loss
        self.layout = layout
        self.compiled = compiled
        self.fixed_shapes = fixed_shapes
        self.task = task or ClassScorer(label_smoothing=optimization.label_smoothing)
        self._loss_sum: Tensor | float = 0.0  # the sum of the losses that `_require_finite` has yet to check
        self._losses: Step = self._losses_of  # `on_train_start` may replace this with its compiled version

    def forward(self, inputs: Inputs) -> Any:
        call = as_call(self.model, inputs)  # sorts the inputs into positional and keyword arguments
        return self.model(*call.args, **call.kwargs)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        """Give the batch's inputs the model's memory layout."""
        # An image with one channel counts as contiguous even with channels-last strides. Only a copy resets those.
        must_copy = self.layout == torch.contiguous_format
        return map_tensors(lambda _, x: x.to(memory_format=self.layout, copy=must_copy), batch[0]), batch[1]

    def _divergence_error(self, name: str, loss: float) -> HopelessError:
        return HopelessError(
            f"training has diverged: the {name} is {loss} at step {self.global_step}. "
            "Start again with a lower learning rate."
        )

    def _require_finite(self) -> None:
        """Refuse to go on if any loss since the last call was not finite.

        Reading a loss makes the CPU wait for the GPU. So on a GPU this is called only when the step waits anyway, to
        log or to save.
        """
        total = float(self._loss_sum)
        self._loss_sum = 0.0
        if not math.isfinite(total):
            raise self._divergence_error("loss", total)

    def on_save_checkpoint(self, checkpoint: SavedState) -> None:
        self._require_finite()

    def on_train_start(self) -> None:
        if self.compiled:
            # A CUDA graph's replay overwrites the previous gradients, which rules out accumulation and several ranks.
            may_overwrite_gradients = self.trainer.world_size == 1 and self.trainer.accumulate_grad_batches == 1
            can_replay = self.device.type == "cuda" and self.fixed_shapes and may_overwrite_gradients
            self._losses = compiled_step(self._losses_of, in_cuda_graph=can_replay)

    def on_train_epoch_start(self) -> None:
        restore_after_limit()  # storing many batches may have limited the allocator's reuse of freed memory

    def _losses_of(self, inputs: Inputs, target: Any) -> Losses:
        """Return the whole loss, the task's loss and the model's output. The last two are detached."""
        # The forward pass may change its input in place, and a distillation's teacher still needs the original.
        model_inputs = inputs if self.extra_loss is None else map_tensors(lambda _, x: x.clone(), inputs)
        # A detector may compute its loss in its forward pass. Its task then has `showing`, to hand it the target.
        if hasattr(self.task, "showing"):
            with self.task.showing(self.model, target):
                output = self.forward(model_inputs)
        else:
            output = self.forward(model_inputs)
        task_loss = self.task.loss(output, target)
        loss = task_loss if self.extra_loss is None else self.extra_loss(task_loss, output, inputs)
        return loss, task_loss.detach(), map_tensors(lambda _, y: y.detach(), output)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        with _allowing_batch_of_one(self.model, *batch):
            loss, task_loss, output = self._losses(*batch)
        self._loss_sum = self._loss_sum + loss.detach().float()
        if loss.is_cpu:
            self._require_finite()
        return {"loss": loss, "task_loss": task_loss, "output": output}

    def step_scores(self, outputs: Mapping[str, Any], batch: Batch) -> Figures:
        """Return a training step's losses and its metric, over all ranks."""
        self._require_finite()
        # Lightning has divided the loss by the number of accumulated batches.
        whole_loss = outputs["loss"].detach().float() * self.trainer.accumulate_grad_batches
        losses = torch.stack([whole_loss, outputs["task_loss"].float()])
        loss, task_loss = self.trainer.strategy.reduce(losses, reduce_op="mean").tolist()
        scores = {"loss": loss, "task_loss": task_loss}
        statistics = self._over_ranks(self.task.statistics(outputs["output"], batch[1]))
        metric = self.task.metric.name
        if metric != "loss":  # that key is taken already
            with suppress(NothingScoredError):  # no sample or position in this batch has a label
                scores[metric] = self.task.scores(statistics)[metric]
        return scores

    def _over_ranks(self, statistics: Any) -> Any:
        """Return the sum of every rank's statistics."""
        if self.trainer.world_size == 1:
            return statistics
        if isinstance(statistics, Tensor) and statistics.device == self.device:
            return self.trainer.strategy.reduce(statistics, reduce_op="sum")
        of_each_rank: list[Any] = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(of_each_rank, statistics)
        return sum(of_each_rank)

    def on_validation_epoch_start(self) -> None:
        self._validation_statistics: Any = 0.0

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._validation_statistics = self._validation_statistics + self.task.statistics(self(batch[0]), batch[1])

    def on_validation_epoch_end(self) -> None:
        scores = self.task.scores(self._over_ranks(self._validation_statistics))
        if not math.isfinite(scores["loss"]):
            raise self._divergence_error("validation loss", scores["loss"])
        scores["images"] = scores.pop("count")  # the history has this name for the count, whatever the samples are
        logged = {f"val/{name}": value for name, value in scores.items()}
        self.log_dict(logged, logger=False)
        if self.trainer.sanity_checking:
            return
        # Lightning would step a plateau scheduler after the epoch's checkpoint, so a resumed run would miss that step.
        for entry in self.trainer.lr_scheduler_configs:
            if isinstance(entry.scheduler, ReduceLROnPlateau):
                if entry.monitor not in logged:
                    raise HopelessError(f"scheduler.monitor={entry.monitor} is not one of: {', '.join(logged)}")
                entry.scheduler.step(logged[entry.monitor])

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step the scheduler, unless it is a plateau scheduler, which `on_validation_epoch_end` steps."""
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def _fuses_optimizer(self) -> bool:
        """Return whether to use a fused optimizer, which updates all the weights in one kernel.

        It is not used with sparse gradients or weights that are not floats, nor in these cases:
        - With gradient clipping in mixed precision. Lightning refuses that, since a fused optimizer undoes the loss
          scale by itself, and the gradients would be clipped while they are still scaled.
        - In float16, where the methods that read or change gradients would see the scaled ones.
        - In float32 on a CPU. There the update is a small part of a step, and the plain optimizer keeps each seed's
          results as they have always been.
        """
        precision = self.trainer.precision
        if precision == "16-mixed" or (precision == "bf16-mixed" and self.trainer.gradient_clip_val):
            return False
        # An embedding with `sparse=True` has sparse gradients.
        if any(getattr(module, "sparse", False) is True for module in self.model.modules()):
            return False
        if not all(weight.is_floating_point() for weight in self.model.parameters()):
            return False
        return self.device.type == "cuda" or (self.device.type == "cpu" and precision == "bf16-mixed")

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Give each gradient the strides of its weight.

        A fused optimizer pairs a weight's values with its gradient's by their order in memory, and a callback may have
        replaced either tensor with one of another layout.
        """
        for group in optimizer.param_groups:
            if not group.get("fused"):
                continue
            for weight in group["params"]:
                if weight.grad is not None and weight.grad.stride() != weight.stride():
                    weight.grad = torch.empty_like(weight).copy_(weight.grad)

    def configure_optimizers(self) -> Any:
        optimizer = self.optimization.optimizer_for(self.model.parameters(), fused=self._fuses_optimizer())
        steps = int(self.trainer.estimated_stepping_batches)
        epochs = math.ceil(steps / steps_per_epoch(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": self.optimization.schedule_for(optimizer, steps, epochs)}
