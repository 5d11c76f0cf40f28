"""Pruning and refitting a model layer by layer, without training, so that it keeps the dense model's outputs.

`prune_obs` chooses masks by second-order information, in the manner of Optimal Brain Surgeon (OBS). `refit_for_cuts`
and `refit_towards` make up for channels or layers that other code removes.

To "refit" a layer is to choose its remaining weights by least squares, so that its outputs Y change as little as
possible on sampled inputs X. That needs only the means of X'X (`hessian`) and of Y'X (`cross`).

The solvers see a weight as rows: [conv groups, outputs of a group, inputs of an output]. A layer is "wide" if it has
too many inputs for one Hessian. Its inputs are then split into parts, each of which is solved as if it were a group.
`as_rows` and `in_parts` convert to those forms, and `from_rows` and `from_parts` convert back.

A `Sampler` gives a layer's inputs in the model as changed so far, with the outputs that the dense model has there. A
position is one pixel or token of those outputs. A layer is "refittable" unless its weight is shared, computed, or read
by other code. `make_compressible` returns a model's conv and linear layers by name.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.budgets import Ratios
from paring.algorithms.reconstruction import Reconstruction, steady_energy
from paring.algorithms.sparsity_budget import share_sparsity
from paring.calibration.layer_samples import Sampler
from paring.calibration.moments import Moments
from paring.calibration.patches import as_rows, from_parts, from_rows, in_parts, is_wide, output_rows, patches
from paring.errors import ParingError, require_choice
from paring.formats.nm import nm_mask
from paring.formats.unstructured import ratio_mask, require_sparsity
from paring.graph.calls import call, evaluating, flat_output
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.edits import Cuts
from paring.graph.channels.trials import masked
from paring.graph.inputs import Inputs
from paring.graph.loaders import stored_inputs
from paring.graph.weights import groups_of, per_row
from paring.layers import pruners
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import CompressedLayer, layer_at, per_input, refittable_layers
from paring.layers.coverage import warn_if_off_target
from paring.layers.masks import Layers, keepable_weights, open_masks, set_mask
from paring.layers.norm import norm_scale
from paring.layers.recipe import note_fallback, recipe_of
from paring.layers.selection import LayerTypes
from paring.system.progress import OccasionalLines, Progress, counted

_FEWEST_POSITIONS_OF_A_BATCH = 256  # this many are sampled from a batch, however many batches there are
_REFIT_MEMORY_MB = 2048  # for the activations that a refit's `Sampler` holds
_REFIT_DAMPING = 0.01  # how strongly a refit is drawn to the old weights, as a share of the Hessian's diagonal
_ITERATED_POSITIONS = 1 << 16  # the number of output positions that an iterative refit samples
_DIRECT_POSITIONS_FOR_EACH_INPUT = 16  # a direct refit samples this many output positions for each input
_FEWEST_DIRECT_POSITIONS = 1 << 14  # but at least this many in all


class _Problem:
    """One layer's least-squares problem. A bias or a batch norm after the layer serves as the intercept."""

    def __init__(self, sampler: Sampler, name: str, positions: int, columns: Tensor | None = None) -> None:
        """Collect the named layer's statistics from about `positions` output positions.

        With `columns`, only those inputs are used. The layer must then have one conv group, and must not be wide.
        """
        layer = layer_at(sampler.model, name)
        self.layer = layer
        self.start = in_parts(layer, as_rows(layer, layer.masked_weight()).float())  # the weight before the fit
        self.norm = sampler.norms.get(name)  # the batch norm after the layer, if it has one
        # This is the tensor that holds the intercept, or None if the layer has neither a norm nor a bias.
        self.intercept: Any = layer.raw_bias if self.norm is None else self.norm.running_mean
        limit = max(positions // len(sampler.batches), _FEWEST_POSITIONS_OF_A_BATCH)
        moments = Moments()
        output_total = torch.zeros(())
        for x, y in sampler.samples(name):
            rows = patches(layer, x, limit=limit)  # the inputs of each sampled position
            targets = output_rows(layer, y, limit=limit)  # the outputs at the same positions
            if columns is not None:
                rows = rows.index_select(2, columns)
            # A wide layer's parts are solved separately, so the whole layer's outputs are no target for them.
            moments.add(in_parts(layer, rows), None if is_wide(layer) else targets)
            output_total = output_total + targets.sum(1)[..., None]
        self.mean_x = from_parts(layer, moments.mean)
        self.mean_y = output_total / moments.count
        self.samples_per_input = moments.count / self.mean_x.shape[-1]
        if self.intercept is None:
            self.hessian = moments.hessian
            self.cross = moments.cross
        else:  # the intercept will take care of the means, so the fit is on centred inputs and outputs
            self.hessian = moments.covariance(floor=1e-5)
            self.cross = moments.cross - self.mean_y @ self.mean_x
        if is_wide(layer):  # each part aims at what it adds to the layer's output with its weights from before the fit
            self.cross = self.start @ self.hessian

    def solve(
        self, choose: Callable[[Tensor], Tensor], damping: float, iterations: int, *, steady: bool = False
    ) -> None:
        """Prune and refit the layer. `choose` maps scores, shaped like the weight, to a mask.

        With `steady`, an input that is nearly always zero is kept from getting a huge weight.
        """
        layer = self.layer
        # A batch norm scales each output channel, and with it that channel's error, so the scores are scaled likewise.
        gain = 1.0 if self.norm is None else per_row(norm_scale(self.norm).abs() + 1e-12, layer.raw_weight)
        kept = keepable_weights(layer)  # False for the weights that are pruned for good

        def project(score: Tensor) -> Tensor:
            """Apply `choose` to scores in the solver's layout, and return the mask in that layout."""
            mask = choose(from_rows(layer, from_parts(layer, score)) * gain * kept) & kept
            return in_parts(layer, as_rows(layer, mask))

        weight, mask = Reconstruction(self.hessian, damping, steady=steady).solve(
            self.start, self.cross, project, iterations
        )
        weight = from_parts(layer, weight)
        layer.write(from_rows(layer, weight))
        if layer.mask is not None:
            set_mask(layer, from_rows(layer, from_parts(layer, mask)))
        self._move_intercept(weight)

    def solve_directly(self, columns: Tensor, damping: float) -> None:
        """Solve the least squares on `columns` in one step, for a layer with no mask. The other weights become zero."""
        pull = damping * steady_energy(self.hessian)  # how strongly each input's weights are drawn to their old values
        factor = torch.linalg.cholesky(self.hessian + pull.diag_embed())
        weight = torch.cholesky_solve((self.cross + pull * self.start[..., columns]).mT, factor).mT
        self.layer.write(from_rows(self.layer, torch.zeros_like(self.start).index_copy_(2, columns, weight)))
        self._move_intercept(weight)

    def _move_intercept(self, weight: Tensor) -> None:
        """Move the norm's mean, or else the bias, to make up for the mean error that `weight` leaves."""
        if self.intercept is None:
            return
        shift = (self.mean_y - weight @ self.mean_x.mT).flatten()
        if self.layer.raw_bias is not None:
            shift = shift - self.layer.raw_bias
        self.intercept.add_(shift if self.norm is None else -shift)  # a bias is added, but a norm's mean is subtracted


def _has_direct_solution(layer: CompressedLayer) -> bool:
    """Return whether the layer's refit is one least-squares problem over the same inputs for every output."""
    return groups_of(layer) == 1 and layer.mask is None and not is_wide(layer)


def _refit(sampler: Sampler, name: str, gone: Sequence[int], *, directly: bool) -> None:
    """Refit one layer so that it does without the input channels in `gone`. For `directly`, see `refit_for_cuts`."""
    layer = layer_at(sampler.model, name)
    weight = layer.raw_weight
    kept = weight.new_ones(groups_of(layer) * weight.shape[1], dtype=torch.bool)
    kept[list(gone)] = False
    if directly and _has_direct_solution(layer):
        # A row lists all the input channels once for each position of the kernel.
        columns = kept.repeat(weight[0, 0].numel()).nonzero()[:, 0]
        positions = max(_DIRECT_POSITIONS_FOR_EACH_INPUT * len(columns), _FEWEST_DIRECT_POSITIONS)
        _Problem(sampler, name, positions, columns).solve_directly(columns, _REFIT_DAMPING)
    else:
        # The pruning solver is used with a fixed mask, which keeps all the weights of the kept channels.
        mask = per_input(layer, kept, weight).expand_as(weight)
        problem = _Problem(sampler, name, _ITERATED_POSITIONS)
        problem.solve(lambda _: mask, _REFIT_DAMPING, iterations=20, steady=directly)


def refit_for_cuts(
    model: nn.Module, batches: Sequence[Inputs], cuts: Cuts, progress: Progress | None = None, *, directly: bool = False
) -> None:
    """Refit the layers that are about to lose input channels, and the ones after them.

    `cuts` has the channels that each module will lose, by its side: "in" stands for a layer's inputs.

    With `directly`, a layer is solved in one step where that is possible, which is several times faster than iterating.
    It also keeps an input that is nearly always zero from getting a huge weight.
    """
    gone = {name: sides["in"] for name, sides in cuts.items() if "in" in sides}
    with evaluating(model), opened_attention(model):
        sampler = Sampler(model, batches, _REFIT_MEMORY_MB)
        refittable = refittable_layers(model)
        # An attention's `out_proj` is not listed as refittable, since torch reads its weight without calling it. But
        # under `opened_attention` it is called, so its inputs can be sampled here.
        names = [
            name
            for name in make_compressible(model)
            if name in refittable or (name in gone and name.endswith("out_proj"))
        ]
        affected = False  # becomes True at the first layer that loses inputs
        # This makes each group norm leave the channels that it is about to lose out of its statistics.
        with masked(model, {name: sides for name, sides in cuts.items() if "in" not in sides}):
            for name in counted(names, "Refitting", progress):
                affected = affected or name in gone
                if affected:
                    _refit(sampler, name, gone.get(name, ()), directly=directly)


def refit_towards(
    model: nn.Module,
    dense: nn.Module,
    names: Collection[str],
    batches: Sequence[Inputs],
    progress: Progress | None = None,
) -> None:
    """Refit the layers `names` in turn, so that each gives the output of the layer with the same name in `dense`.

    A layer that has no direct solution is left as it is.
    """
    with evaluating(model), evaluating(dense):
        sampler = Sampler(model, batches, _REFIT_MEMORY_MB, dense)
        refittable = refittable_layers(model)
        in_order = [name for name in make_compressible(model) if name in names and name in refittable]
        for name in counted(in_order, "Refitting", progress):
            if _has_direct_solution(refittable[name]):
                _refit(sampler, name, gone=(), directly=True)


def _measured_ratios(sampler: Sampler, layers: Layers, sparsity: float, positions: int, damping: float) -> Ratios:
    """Return a sparsity for each layer, such that together they reach `sparsity`.

    Each layer is pruned by itself to three trial sparsities around the target. The errors that these cause in the
    model's output decide how the zeros are shared out.
    """
    odds = sparsity / (1 - sparsity)
    # At a sparsity of 0.5, for example, these are 0.25, 0.5 and 0.75.
    trial_sparsities = [odds * factor / (1 + odds * factor) for factor in (1 / 3, 1, 3)]

    def outputs() -> Tensor:
        return torch.cat([flat_output(call(sampler.model, batch)).float() for batch in sampler.batches])

    dense_outputs = outputs()
    errors = []
    for name, layer in counted(layers.items(), "Sharing the sparsity"):
        problem = _Problem(sampler, name, positions)
        # Each trial overwrites these tensors, so they are put back after it.
        changed = layer.parameter, layer.mask, problem.intercept
        originals = {tensor: tensor.clone() for tensor in changed if tensor is not None}
        for trial_sparsity in trial_sparsities:
            problem.solve(partial(ratio_mask, sparsity=trial_sparsity), damping, iterations=30)
            errors.append(float((outputs() - dense_outputs).square().mean()))
            for tensor, original in originals.items():
                tensor.copy_(original)
    sizes = [layer.raw_weight.numel() for layer in layers.values()]
    ratios = share_sparsity(trial_sparsities, torch.tensor(errors).reshape(len(layers), -1), sizes, sparsity)
    return dict(zip(layers, ratios, strict=True))


def prune_obs(
    model: nn.Module,
    batches: Iterable[Any],
    sparsity: float | None = None,
    *,
    n: int = 2,
    m: int = 4,
    mask_algo: str = "mask_1d",
    scope: str = "global",
    damping: float = 0.01,
    iterations: int = 100,
    positions: int = 1 << 17,
    refit_dense: bool = False,
    min_samples: float = 0,
    memory_mb: float = 2048,
    exclude: Collection[str] = (),
    layer_types: LayerTypes | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Prune to `sparsity`, or to n:m if that is None, and refit the kept weights on `batches`, in place.

    Each layer sees the inputs of the model as pruned so far and aims at the dense model's outputs, so it
    makes up for the layers before it; the last layer of a residual branch also makes up for its shortcut.
    `positions` bounds the output positions sampled for each layer. `refit_dense` lets the layers that stay
    dense, such as an excluded classifier, make up for the others too. A layer with fewer than `min_samples`
    positions for each of its inputs, whose fit would follow the noise, is pruned by magnitude.
    With the `scope` "global", each layer gets a sparsity of its own, and with "uniform" all get the same.
    """
    require_choice("scope", scope, ("global", "uniform"))
    pattern = None
    if sparsity is None:
        pattern = pruners.nm_pattern(n, m, mask_algo)
    else:
        require_sparsity(sparsity)
    model = uncompiled(model)
    batches = stored_inputs(model, batches)
    if not batches:
        raise ParingError("prune_obs needs at least one batch")
    if recipe_of(model).keys() & {"fold", "quant"}:
        raise ParingError("call prune_obs before fold_bn and quantize")
    layers = pruners.prunable_layers(
        model,
        exclude=exclude,
        layer_types=layer_types,
        min_inputs=m if pattern else 1,
        example_input=batches[0],
    )
    open_masks(model, layers, pattern)  # gives the layers masks, and records their pattern
    refittable = refittable_layers(model)
    refitted = {name: layer for name, layer in layers.items() if name in refittable}  # both pruned and refitted
    # The loop below visits the layers to prune, and with `refit_dense` also those that are only refitted.
    visited = [name for name in make_compressible(model) if name in layers or (refit_dense and name in refittable)]
    ratios = dict.fromkeys(layers, sparsity or 0.0)
    with evaluating(model):
        if sparsity and scope == "global" and len(refitted) > 1:  # each layer gets a sparsity of its own
            # A quarter of the data serves to share out the sparsity.
            quarter = batches[: max(len(batches) // 4, 1)]
            ratios |= _measured_ratios(Sampler(model, quarter, memory_mb), refitted, sparsity, positions // 4, damping)
        sampler = Sampler(model, batches, memory_mb)
        progress = progress or partial(OccasionalLines(), "Second-order pruning")
        for done, name in enumerate(visited, 1):
            if pattern is not None and name in layers:
                choose = partial(nm_mask, n=n, m=m, mask_algo=mask_algo)
            else:
                choose = partial(ratio_mask, sparsity=ratios.get(name, 0.0))  # 0 for a layer that is only refitted
            problem = _Problem(sampler, name, positions) if name in refittable else None
            if problem is not None and problem.samples_per_input >= min_samples:
                problem.solve(choose, damping, iterations)
            elif name in layers:
                why = "too little data to fit it" if problem else "its weight is shared, computed or read directly"
                layer = layers[name]
                note_fallback(model, name, f"pruned by magnitude: {why}")
                set_mask(layer, choose(layer.masked_weight().abs()) & keepable_weights(layer))
            progress(done, len(visited))
    if sparsity is not None:
        warn_if_off_target(layers, sparsity)
