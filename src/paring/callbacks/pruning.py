"""When masks are set and moved."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from paring.analysis.accounts import masked_share
from paring.callbacks.base import CompressionCallback, Stage, steps_per_epoch, total_steps
from paring.errors import ParingError, ParingWarning
from paring.graph.inputs import Inputs
from paring.layers import pruners
from paring.layers.adoption import adopt
from paring.layers.compressed import masked_layers
from paring.layers.coverage import warn_if_off_target
from paring.layers.masks import Layers, open_masks, set_mask
from paring.layers.recipe import recipe_of
from paring.layers.selection import LayerTypes
from paring.solvers.channel_order import permute_channels
from paring.solvers.second_order import prune_obs
from paring.sparsity.nm import require_pattern
from paring.sparsity.schedule import cubic_sparsity, update_steps
from paring.trees import first_tensor

_DEFAULT_WINDOW = 0.75  # of the training, which leaves the last quarter to recover
# The quick refit takes this many input values, or this many samples if they are large.
_REFIT_VALUES, _REFIT_SAMPLES = 1 << 22, 128


class _Pruning(CompressionCallback):
    stage = Stage.PRUNE

    def __init__(self, *, exclude: Collection[str] = (), layer_types: LayerTypes | None = None, **shared: Any) -> None:
        super().__init__(**shared)
        self.selection: dict[str, Any] = {"exclude": exclude, "layer_types": layer_types}


class MagnitudePruning(_Pruning):
    """Prunes every `mini_batch_pruning_frequency` optimizer steps while start_epoch <= epoch < end_epoch.

    The last mask stays. With `regrow`, earlier updates only zero the weights, which may then grow back.
    With `initial_sparsity`, the sparsity rises from it along a cubic curve. With no training it prunes at once.
    """

    def __init__(
        self,
        sparsity: float | Mapping[str, float] | None = None,
        *,
        threshold: float | None = None,
        scope: str = "global",
        block: Sequence[int] = (1, 1),
        initial_sparsity: float | None = None,
        start_epoch: float = 0,
        end_epoch: float | None = None,
        mini_batch_pruning_frequency: int = 50,
        regrow: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        pruners.require_magnitude_options(sparsity, threshold, scope, block)
        if mini_batch_pruning_frequency < 1 or start_epoch < 0 or (end_epoch is not None and end_epoch <= start_epoch):
            raise ParingError("pruning needs 0 <= start_epoch < end_epoch, and a frequency of at least 1")
        if initial_sparsity is not None and threshold is not None:
            raise ParingError("gradual pruning needs a sparsity, not a threshold")
        self.sparsity, self.initial, self.regrow = sparsity, initial_sparsity, regrow
        self.options: dict[str, Any] = {"threshold": threshold, "scope": scope, "block": block}
        self.window, self.frequency = (start_epoch, end_epoch), mini_batch_pruning_frequency
        self.updates = range(1)

    def _chosen(self) -> tuple[Layers, float | dict[str, float] | None]:
        layers = pruners.prunable_layers(self.model, **self.selection)
        if not isinstance(self.sparsity, Mapping):
            return layers, self.sparsity
        ratios = pruners.layer_ratios(self.model, layers, self.sparsity)
        return {name: layers[name] for name in ratios}, ratios

    def apply(self) -> None:
        adopt(self.model, self.context.example)
        open_masks(self.model, self._chosen()[0], regrow=self.regrow)
        if not self.context.trains or (self.window[0] == 0 and self.initial is None):
            self._update(1.0, last=True)

    def explains_model(self) -> bool:
        return self.context.trains and all(layer.mask is not None for layer in self._chosen()[0].values())

    def _update(self, progress: float, *, last: bool) -> None:
        layers, targets = self._chosen()
        if (initial := self.initial) is not None and isinstance(targets, dict):
            targets = {name: cubic_sparsity(progress, min(initial, end), end) for name, end in targets.items()}
        elif initial is not None and isinstance(targets, int | float):
            targets = cubic_sparsity(progress, min(initial, targets), targets)
        for name, mask in pruners.magnitude_masks(layers, targets, **self.options).items():
            set_mask(layers[name], mask)
            if self.regrow and not last:
                set_mask(layers[name], torch.ones_like(mask))
        if last:
            warn_if_off_target(layers, targets)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, total = steps_per_epoch(trainer), total_steps(trainer)
        start, end = self.window
        first = int(start * epoch)
        if first >= total:
            raise ParingError(f"start_epoch={start} is past the end of training, so nothing would be pruned")
        stop = first + round((total - first) * _DEFAULT_WINDOW) if end is None else min(round(end * epoch), total)
        self.updates = update_steps(first, stop, self.frequency)
        self.done = bisect_left(self.updates, trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # With several optimizers the step rises by more than one, and can pass over an update.
        due, count = bisect_right(self.updates, trainer.global_step), len(self.updates)
        if due > self.done:
            self.done = due
            self._update((due - 1) / (count - 1) if count > 1 else 1.0, last=due == count)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.settled(trainer):
            warnings.warn("training ended before pruning reached its target", ParingWarning, stacklevel=1)

    def settled(self, trainer: Trainer) -> bool:
        steady = self.initial is None and not self.regrow and self.options["threshold"] is None
        return trainer.global_step > self.updates[0 if steady else -1]


class GradualPruning(MagnitudePruning):
    """Magnitude pruning on the cubic schedule of Zhu and Gupta (2017)."""

    def __init__(
        self,
        sparsity: float | Mapping[str, float],
        *,
        initial_sparsity: float = 0.0,
        mini_batch_pruning_frequency: int = 10,
        **options: Any,
    ) -> None:
        frequency = mini_batch_pruning_frequency
        super().__init__(sparsity, initial_sparsity=initial_sparsity, mini_batch_pruning_frequency=frequency, **options)


class _Patterned(_Pruning):
    """`permute` reorders channels first, so that the masks can keep more."""

    def __init__(
        self, n: int = 2, m: int = 4, *, mask_algo: str = "mask_1d", permute: bool = False, **shared: Any
    ) -> None:
        super().__init__(**shared)
        require_pattern(n, m, mask_algo)
        self.n, self.m, self.mask_algo, self.permute = n, m, mask_algo, permute

    def apply(self) -> None:
        if self.permute:
            permute_channels(
                self.model, self.context.example, self.n, self.m, progress=self.context.progress, **self.selection
            )
        self._prune(n=self.n, m=self.m, mask_algo=self.mask_algo, **self.selection)

    def explains_model(self) -> bool:
        masks, pattern = recipe_of(self.model).get("masks", {}), pruners.nm_pattern(self.n, self.m, self.mask_algo)
        layers = pruners.prunable_layers(self.model, min_inputs=self.m, **self.selection)
        return all(masks.get(name, {}).get("pattern") == pattern for name in layers)

    def _prune(self, **options: Any) -> None:
        pruners.prune_nm(self.model, example_input=self.context.example, **options)

    def _fit(self, batches: Sequence[Inputs], **options: Any) -> None:
        prune_obs(self.model, batches, progress=partial(self.context.progress, "Second-order pruning"), **options)


class ASP(_Patterned):
    """Sets N:M masks before training and keeps them: by magnitude, or with `refit` by a quick `prune_obs`."""

    def __init__(self, n: int = 2, m: int = 4, *, refit: bool = False, **options: Any) -> None:
        super().__init__(n, m, **options)
        self.refit = refit

    def _prune(self, **options: Any) -> None:
        if not self.refit:
            super()._prune(**options)
            return
        batches = self.context.inputs
        first = first_tensor(batches[0])
        enough = max(_REFIT_VALUES // first.numel(), _REFIT_SAMPLES // len(first), 1)
        self._fit(batches[:enough], iterations=20, positions=1 << 15, min_samples=1, **options)


class SecondOrderPruning(_Patterned):
    """`prune_obs` before training: to `sparsity`, or to n:m if that is None."""

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        scope: str = "global",
        damping: float = 0.01,
        iterations: int = 100,
        positions: int = 1 << 17,
        refit_dense: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.permute &= sparsity is None  # the order of channels means nothing to an unstructured mask
        self.solver: dict[str, Any] = {
            "sparsity": sparsity,
            "scope": scope,
            "damping": damping,
            "iterations": iterations,
            "positions": positions,
            "refit_dense": refit_dense,
        }

    def explains_model(self) -> bool:
        sparsity = self.solver["sparsity"]
        return super().explains_model() if sparsity is None else abs(masked_share(self.model) - sparsity) < 0.005

    def _prune(self, **options: Any) -> None:
        self._fit(self.context.inputs, **self.solver, **options)


class SRSTE(_Patterned):
    """N:M masks that are chosen again at every step, from weights that all keep training."""

    def __init__(self, n: int = 2, m: int = 4, *, decay: float = 2e-4, **options: Any) -> None:
        super().__init__(n, m, **options)
        self.decay = decay

    def _prune(self, **options: Any) -> None:
        super()._prune(straight_through=True, **options)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            for layer in masked_layers(self.model).values():
                if layer.straight_through:
                    pruners.set_nm_mask(layer, self.n, self.m, self.mask_algo)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        pruners.decay_pruned_weights(self.model, self.decay)
