"""Finding a model's residual blocks, and removing those that it misses least."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.greedy import least_harmful
from paring.calibration.second_order import refit_towards
from paring.callbacks.base import CompressionCallback
from paring.callbacks.order import Stage
from paring.errors import ParingError, name_some
from paring.graph.calls import call, copy_of, evaluating, probe
from paring.graph.channels.edits import Cuts, remove_channels, undone
from paring.graph.inputs import Inputs
from paring.graph.loaders import stored_inputs
from paring.graph.trees import first_tensor
from paring.layers.adoption import adopt, uncompiled
from paring.layers.folds import reestimate_bn
from paring.layers.macs import layer_macs
from paring.layers.recipe import recipe_of
from paring.methods.blocks import BlockOptions
from paring.system.progress import Progress

_JUDGED = 128  # samples on which a removal's damage is measured
_ALIKE = 0.2  # the least correlation between a residual block's input and its output


def residual_blocks(model: nn.Module, example: Inputs) -> dict[str, str]:
    """Return the edit that removes each block: an item of a list, with several layers, that runs once and whose
    output resembles its input. Of nested ones, the innermost count."""
    calls: dict[str, list[str | None]] = {}

    def seen(name: str, x: Tensor | None, output: Any) -> None:
        y, fits = (output[0] if isinstance(output, tuple) else output), False
        if isinstance(y, Tensor) and x is not None and x.shape == y.shape and x.is_floating_point():
            fits = bool(torch.stack([x.flatten(), y.flatten()]).float().corrcoef()[0, 1] > _ALIKE)
        calls.setdefault(name, []).append(
            f"bypassed {len(output) if isinstance(output, tuple) else 0}" if fits else None
        )

    inputs: dict[str, Tensor | None] = {}
    with ExitStack() as hooks, evaluating(model):
        for name, module in model.named_modules():
            listed = name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Sequential | nn.ModuleList)
            if listed and sum(layer.startswith(f"{name}.") for layer in adopt(model)) > 1:

                def before(_: object, args: Any, kwargs: Any, name: str = name) -> None:
                    x = next(iter((*args, *kwargs.values())), None)
                    inputs[name] = x.clone() if isinstance(x, Tensor) else None

                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(lambda _, __, y, n=name: seen(n, inputs.pop(n), y)))
        call(model, example)
    found = {name: edits[0] for name, edits in calls.items() if len(edits) == 1 and edits[0]}
    return {name: edit for name, edit in found.items() if not any(other.startswith(f"{name}.") for other in found)}


def _forget(model: nn.Module, blocks: Collection[str]) -> None:
    recipe, gone = recipe_of(model), tuple(f"{name}." for name in blocks)
    for entries in (recipe["layers"], recipe.get("masks", {})):
        for name in [name for name in entries if name.startswith(gone)]:
            del entries[name]
    for notes in (recipe.get("skipped", []), recipe.get("remarks", [])):
        notes[:] = [note for note in notes if not note["name"].startswith(gone)]


def prune_blocks(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    macs: float | None = None,
    count: int | None = None,
    exclude: Collection[str] = (),
    refit: bool = True,
    progress: Progress | None = None,
) -> dict[str, float]:
    """Remove residual blocks in place, until the share `macs` of the MACs is left or `count` blocks have gone.

    The blocks that change the output on `batches` least for their MACs go first. Returns their names, each with the
    relative squared error of the output once it had gone, before any refit. Make the optimizer afterwards.
    """
    if (macs is None) == (count is None):
        raise ParingError("give either macs or count")
    model, few = uncompiled(model), list[Inputs]()
    if recipe_of(model).keys() & {"fold", "quant"}:
        raise ParingError("call prune_blocks before fold_bn and quantize")
    inputs: Sequence[Inputs] = stored_inputs(model, batches)
    while len(few) < len(inputs) and sum(len(first_tensor(batch)) for batch in few) < _JUDGED:
        few.append(inputs[len(few)])
    order, edits = list(adopt(model, few[0])), residual_blocks(model, few[0])
    for glob in (glob for glob in exclude if not any(fnmatchcase(name, glob) for name in edits)):
        raise ParingError(f"shrink.exclude: {glob!r} matches no residual block. The blocks are: {name_some(edits)}")
    expected, (each, total) = torch.cat([probe(model, batch) for batch in few]), layer_macs(model, few[0])

    def cuts_for(names: Collection[str]) -> Cuts:
        return {name: {edits[name]: []} for name in names}

    def damage(names: Collection[str], batches: Sequence[Inputs] = few) -> float:
        with undone(model, list(names)):
            remove_channels(model, cuts_for(names))
            found = torch.cat([probe(model, batch) for batch in batches])
        error = (found - expected[: len(found)]).nan_to_num(0).square().sum() / expected.nan_to_num(
            0, 0, 0
        ).square().sum()
        return float(error)

    savings = {}
    for name in (name for name in edits if not any(fnmatchcase(name, glob) for glob in exclude)):
        with suppress(Exception):  # its parent needs more of it than its output
            damage([name], few[:1])
            savings[name] = (
                1.0 if count else sum(n for layer, n in each.items() if layer.startswith(f"{name}.")) / total
            )
    savings = {name: saving for name, saving in savings.items() if saving}
    if (wanted := count or 1 - (macs or 0)) > sum(savings.values()):
        most = f"{len(savings)} blocks" if count else f"{sum(savings.values()):.0%} of the MACs"
        raise ParingError(f"only {most} can go, in the residual blocks {name_some(savings) or '(none was found)'}")
    chosen, dense = least_harmful(savings, damage, wanted), copy_of(model)
    remove_channels(model, cuts_for(chosen))
    recipe_of(model).setdefault("channels", []).append(cuts_for(chosen))
    _forget(model, chosen)
    if refit:
        refit_towards(
            model, dense, order[min(i for i, name in enumerate(order) if name not in adopt(model)) :], inputs, progress
        )
    else:
        reestimate_bn(model, inputs)
    return chosen


class BlockPruning(CompressionCallback[BlockOptions]):
    """Calls `prune_blocks` before training, and before any channels are removed."""

    stage, declared = Stage.DEPTH, BlockOptions

    def apply(self) -> None:
        options, context = self.keywords("macs", "count", "exclude", "refit"), self.context
        found = prune_blocks(self.model, context.inputs, progress=context.progress, **options)
        context.report("plan_blocks", {"unit": "divergence", "layers": found})
