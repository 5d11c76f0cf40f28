"""What the pruning methods share: when masks are set and moved.

These are base classes. A callback's `apply` acts once before training, and `self.keywords(...)` gives the named options
as a dict. `self.context` has the data. A model's recipe is its record of how it has been compressed.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer

from paring.algorithms.schedule import cubic_sparsity
from paring.calibration.channel_order import permute_channels
from paring.calibration.second_order import prune_obs
from paring.callbacks.base import CompressionCallback, SavedState
from paring.callbacks.lengths import steps_per_epoch, total_steps
from paring.callbacks.options import ByRank, Patterned, Scheduled
from paring.callbacks.order import Stage
from paring.errors import ParingError, warn
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors, finite_or_zero
from paring.graph.weights import transposed_if_needed
from paring.layers.adoption import make_compressible
from paring.layers.compressed import layer_at
from paring.layers.coverage import WantedSparsity, warn_if_off_target
from paring.layers.masks import Layers, open_masks, set_mask
from paring.layers.pruners import layer_ratios, magnitude_masks, nm_pattern, prunable_layers, set_nm_mask
from paring.layers.recipe import recipe_of
from paring.layers.scores import Score, rule_for, scores_of

_DEFAULT_WINDOW = 0.75  # masks are updated in this share of the training, and the rest is left for recovery
WindowOptions = TypeVar("WindowOptions", bound=Scheduled)
PatternOptions = TypeVar("PatternOptions", bound=Patterned)


class ScheduledPruning(CompressionCallback[WindowOptions]):
    """Calls `update` at regular optimizer steps between `start_epoch` and `end_epoch`, which is called the window."""

    stage = Stage.PRUNE
    updates = range(1)  # the optimizer steps at which the masks are updated; `on_train_start` sets them
    differing: Sequence[str] = ()  # the options that have changed since the checkpoint that training resumes from

    @property
    def reaches_target_at_once(self) -> bool:
        """Return whether the first update already reaches the target, so that the sparsity does not rise later."""
        raise NotImplementedError

    def update(self, progress: float, step: int) -> None:
        """Move the masks. `progress` runs from 0 at the first update to exactly 1 at the last."""
        raise NotImplementedError

    def layers(self) -> Layers:
        """Return the layers to prune."""
        return prunable_layers(self.model, **self.keywords("exclude", "layer_types"))

    def start(self, *, regrow: bool, at_once: bool) -> None:
        """Give the layers masks, and prune now if no training follows. With `regrow`, pruned weights may come back.

        It also prunes now if the window starts with the training, and the method reaches its target `at_once`. So the
        zeros are in place before the batch norms' statistics and the quantizers' ranges are estimated.
        """
        make_compressible(self.model, self.context.example)  # converts the layers, so that they can take masks
        open_masks(self.model, self.layers(), regrow=regrow)
        if not self.context.trains or (at_once and self.options.start_epoch == 0):
            self.update(progress=1.0, step=0)

    def explains_model(self) -> bool:
        # This is asked when a fit starts, of a pruned model whose file does not record its settings. False makes
        # `apply` run again. If training follows, its updates bring the masks to these options' target, so the layers
        # only need to have masks. Without training only `apply` can prune to that target, so it has to run again.
        return self.context.trains and all(layer.mask is not None for layer in self.layers().values())

    def resume_despite(self, differing: Sequence[str]) -> None:
        # This is called when a fit resumes from a checkpoint. The base class then refuses changed options. Here they
        # take effect if an update is still to come, and only `on_train_start` can tell whether one is.
        self.differing = differing

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch_steps = steps_per_epoch(trainer)
        total = total_steps(trainer)
        start_epoch = self.options.start_epoch
        end_epoch = self.options.end_epoch
        first = int(start_epoch * epoch_steps)  # this, `total` and `stop` count optimizer steps
        if first >= total:
            raise ParingError(f"start_epoch={start_epoch} is past the end of training, so nothing would be pruned")
        usual_stop = first + round((total - first) * _DEFAULT_WINDOW)
        stop = usual_stop if end_epoch is None else min(round(end_epoch * epoch_steps), total)
        self.updates = range(first, max(stop, first + 1), self.options.mini_batch_pruning_frequency)  # at least one
        self.done = bisect_left(self.updates, trainer.global_step)  # how many updates a resumed run has behind it
        if self.done == len(self.updates):
            super().resume_despite(self.differing)  # refuses changed options, since no update is left to use them

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # `due` counts the updates up to this step. The step itself may be none of them, since with several optimizers
        # it rises by more than one, and can pass over an update.
        due = bisect_right(self.updates, trainer.global_step)
        if due > self.done:
            self.done = due
            count = len(self.updates)
            progress = (due - 1) / (count - 1) if count > 1 else 1.0
            self.update(progress, self.updates[due - 1])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.settled(trainer):
            warn("training ended before pruning reached its target")

    def settled(self, trainer: Trainer) -> bool:
        """Return whether training has passed the update that reaches the target.

        This is asked after each validation, since early stopping and the choice of the best weights wait for it.
        """
        return trainer.global_step > self.updates[0 if self.reaches_target_at_once else -1]


class RankedPruning(ScheduledPruning[ByRank]):
    """Removes the weights of lowest score, at once or along a cubic curve from `initial_sparsity`."""

    positional = ("sparsity",)
    movement: NamedTensors | None = None
    """Each layer's sum of -gradient x weight over the steps so far. It is kept only if the score asks for it."""

    @property
    def reaches_target_at_once(self) -> bool:
        return self.options.initial_sparsity is None and not self.options.regrow and self.options.threshold is None

    def layers(self) -> Layers:
        # `ratios` maps globs to sparsities. If it is given, only the layers that it names are pruned.
        layers = super().layers()
        ratios = self.options.ratios
        return layers if ratios is None else {name: layers[name] for name in layer_ratios(self.model, layers, ratios)}

    def apply(self) -> None:  # called once, before training
        self.start(regrow=self.options.regrow, at_once=self.options.initial_sparsity is None)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        if trainer.global_step >= self.updates[-1] or not self.movement:
            return  # no update is left to use `movement`, or the score does not ask for it
        # Add this step to `movement`.
        for name, total in self.movement.items():
            layer = layer_at(self.model, name)
            if layer.parameter.grad is not None:
                product = layer.parameter.grad * layer.parameter.detach()
                # `movement` has the outputs on its first axis, but a transposed conv's parameter has the inputs there.
                total -= finite_or_zero(transposed_if_needed(layer, product))  # changes `self.movement` in place

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        rule = rule_for(self.options.score)  # the function that computes the score, or None for magnitudes
        if rule and rule.takes("movement"):
            stored = self.movement or {}  # from the checkpoint, if training resumes
            zeros = {name: torch.zeros_like(layer.raw_weight) for name, layer in self.layers().items()}
            self.movement = {name: stored.get(name, zero).to(zero) for name, zero in zeros.items()}

    def state_dict(self) -> SavedState:
        return {"movement": self.movement} if self.movement else {}

    def load_state_dict(self, state_dict: SavedState) -> None:
        self.movement = state_dict["movement"]

    def update(self, progress: float, step: int) -> None:
        # The base class calls this at each update of the masks.
        layers = self.layers()
        options = self.options

        def sparsity_now(end: float) -> float:
            """Return the sparsity of this update, on the way to `end`."""
            start = options.initial_sparsity
            return end if start is None else cubic_sparsity(progress, min(start, end), end)

        targets: WantedSparsity = None  # it stays None if a `threshold` says what to prune
        if options.ratios is not None:
            targets = {
                name: sparsity_now(end) for name, end in layer_ratios(self.model, layers, options.ratios).items()
            }
        elif options.sparsity is not None:
            targets = sparsity_now(options.sparsity)
        evidence = replace(self.context.evidence, movement=self.movement)  # the data that a score may ask for
        scores = scores_of(self.model, layers, options.score, evidence, step)  # None stands for the magnitudes
        masks = magnitude_masks(layers, targets, scores=scores, **self.keywords("threshold", "scope", "block"))
        for name, mask in masks.items():
            set_mask(layers[name], mask)
            if options.regrow and progress < 1:
                # The first call has zeroed the pruned weights. Opening the mask again lets them grow back.
                set_mask(layers[name], torch.ones_like(mask))
        if progress == 1:
            warn_if_off_target(layers, targets)


class PatternedPruning(CompressionCallback[PatternOptions]):
    """Reorders the channels if `permute` asks for that, after which a subclass's `apply` sets the N:M masks."""

    stage = Stage.PRUNE
    positional: ClassVar[tuple[str, ...]] = ("n", "m")

    def apply(self) -> None:  # called once, before training
        if self.options.permute:
            settings = self.keywords("n", "m", "exclude", "layer_types")
            permute_channels(self.model, self.context.example, progress=self.context.progress, **settings)

    def _layers(self) -> Layers:
        """Return the layers to prune, which must have at least `m` input channels."""
        selection = self.keywords("exclude", "layer_types")
        return prunable_layers(self.model, min_inputs=self.options.m, example_input=self.context.example, **selection)

    def explains_model(self) -> bool:
        # This is asked when a fit starts, of a pruned model whose file does not record its settings. False makes
        # `apply` run again, which is needless if every layer to prune has a mask with these options' pattern.
        masks = recipe_of(self.model).get("masks", {})
        pattern = nm_pattern(**self.keywords("n", "m", "mask_algo"))
        return all(name in masks and masks[name]["pattern"] == pattern for name in self._layers())

    def open_masks(self, *, straight_through: bool = False) -> Layers:
        """Give the layers masks, record their N:M pattern in the model's recipe, and return the layers.

        With `straight_through`, pruned weights go on training, and so can come back.
        """
        layers = self._layers()
        pattern = nm_pattern(**self.keywords("n", "m", "mask_algo"))
        open_masks(self.model, layers, pattern, straight_through=straight_through)
        return layers

    def set_masks(self, layers: Layers, score: Score, step: int = 0) -> None:
        """Keep the `n` weights of highest `score` in each group."""
        # For plain magnitudes there are no scores, and `set_nm_mask` then ranks the weights themselves.
        scores = scores_of(self.model, layers, score, self.context.evidence, step) or {}
        for name, layer in layers.items():
            set_nm_mask(layer, self.options.n, self.options.m, self.options.mask_algo, scores.get(name))

    def prune_and_refit(self, batches: Sequence[Inputs], **solver: Any) -> None:
        """Choose the masks and refit the remaining weights by second-order pruning on `batches`.

        `solver` has further keywords of `prune_obs`.
        """
        settings = self.keywords("n", "m", "mask_algo", "exclude", "layer_types")
        progress = partial(self.context.progress, "Second-order pruning")
        prune_obs(self.model, batches, progress=progress, **settings, **solver)
