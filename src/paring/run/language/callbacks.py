"""Running any method's callback on one block of a language model, as if that block were a model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.block_fit import Outcome
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish
from paring.config.schema import Config, choice_in
from paring.errors import NothingToDoError, ParingError
from paring.formats.coded import Coded
from paring.graph.blocks import Block, Stack
from paring.graph.calls import copy_of
from paring.graph.trees import first_tensor
from paring.layers.adoption import adopt
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.coverage import OUTSIDE
from paring.layers.masks import keep_zeros
from paring.layers.plain import plain_state
from paring.layers.recipe import note_skipped, recipe_of
from paring.plugins.registry import GROUPS
from paring.run.methods import build_methods
from paring.system.seeding import kept_generators, seed_everything
from paring.targets.transformers.target import WITH_ZERO_POINTS, format_for


def _coded(name: str, layer: CompressedLayer, settings: dict[str, Any], dtype: torch.dtype) -> Coded:
    """Return a quantized layer's weight as codes, with its scales rounded to the checkpoint's precision."""
    assert layer.weight_quantizer is not None
    weight = layer.deployed().weight
    form = format_for(name, weight.shape[1], layer.weight_quantizer.bits, settings, dtype)
    scale, low, _ = (
        form.groups(part.expand_as(weight))[..., 0] for part in layer.weight_quantizer.grid(layer.masked_weight())
    )
    found = form.coded(
        weight, {"scales": scale, "zeros": torch.full_like(scale, 1 << form.bits - 1) if form.symmetric else -low}
    )
    if not torch.allclose(found.weight(), weight, 1e-4, 0):
        raise ParingError(f"the grid of {name} is not the one that quant.group_size and quant.symmetric describe")
    return found.rescaled(torch.ones_like(scale))


def require_packable(model: nn.Module, settings: dict[str, Any]) -> None:
    """Refuse a grid that a method has given a layer, if the model's folder cannot hold it."""
    for name, layer in compressed_layers(model).items():
        if layer.weight_quantizer is None:
            continue
        form = format_for(name, layer.raw_weight.shape[1], layer.weight_quantizer.bits, settings, torch.float32)
        if not form.symmetric and form.bits not in WITH_ZERO_POINTS:
            raise ParingError(f"vLLM loads zero points only with 4 or 8 bits, and {name} has {form.bits}")


def outcome_of(model: nn.Module, settings: dict[str, Any], dtype: torch.dtype) -> Outcome:
    """Return the weights of the layers that methods have acted on. `settings` are the config's `quant`."""
    found = Outcome(patterns={name: entry["pattern"] for name, entry in recipe_of(model).get("masks", {}).items()})
    for name, layer in compressed_layers(model).items():
        if layer.weight_quantizer is not None:
            found.results[name] = _coded(name, layer, settings, dtype)
        elif name in found.patterns:
            found.results[name] = layer.deployed().weight
    return found


class _OneBlock(nn.Module):
    """A copy of a block under the name that it has in its model, so that globs and a user's functions see that name."""

    def __init__(self, path: str, block: Block) -> None:
        super().__init__()
        self.path, self.arguments, names = path, block.arguments, path.split(".")
        for depth in range(1, len(names)):
            self.set_submodule(".".join(names[:depth]), nn.Module())
        self.set_submodule(path, copy_of(block.inner))

    def forward(self, states: Tensor) -> Tensor:
        return first_tensor(self.get_submodule(self.path)(states, *self.arguments.args, **self.arguments.kwargs))


class BlockCallback:
    """The method that the config names in `group`. Its calibration data is the block's inputs."""

    def __init__(self, config: Config, group: str, stack: Stack, context: Context) -> None:
        self.group, self.stack, self.context = group, stack, context
        self.names = [
            name for name, layer in stack.model.named_modules() if isinstance(layer, nn.Linear | nn.Embedding)
        ]
        ends = {"@first": next(iter(stack.layers(0))), "@last": stack.ends[1]}
        section = dict(choice_in(config, group))
        section |= {"exclude": [ends.get(glob, glob) for glob in section["exclude"]]} if "exclude" in section else {}
        for key in (key for key in ("ratios", "overrides") if section.get(key)):
            section[key] = {ends.get(glob, glob): value for glob, value in section[key].items()}
        self.config: Any = {**config, **{other: {"kind": "none"} for other in GROUPS}, group: section}

    def __call__(self, index: int, block: Block, inputs: Sequence[Tensor], earlier: Outcome) -> Outcome:
        model, prefix = _OneBlock(path := f"{self.stack.path}.{index}", block).requires_grad_(), f"{path}."
        context = replace(self.context, train_batches=lambda: inputs, inputs_of=lambda states: states, trains=False)
        before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        adopt(model, context.example)
        for name in (name for name in self.names if not name.startswith(prefix)):
            note_skipped(model, name, "all", OUTSIDE)
        keep_zeros(model, self.config["keep_zeros"] or bool(earlier.patterns))
        with suppress(NothingToDoError), kept_generators(), torch.enable_grad():
            seed_everything(self.config["seed"], "block", index)
            begin(methods := build_methods(self.config), model, context)
            finish(methods)
        for note in recipe_of(model).get("skipped", []):
            if note["name"].startswith(prefix):
                note_skipped(self.stack.model, **note)
        require_packable(model, self.config["quant"])
        found = outcome_of(model, self.config["quant"], self.stack.dtype)
        for key, tensor in plain_state(model).items():
            if (
                key in before
                and key.removesuffix(".weight") not in found.results
                and not tensor.equal(before[key].cpu())
            ):
                layer = model.get_submodule(name := key.rpartition(".")[0])
                is_weight = isinstance(layer, CompressedLayer) and key.endswith(".weight")
                found.results[name if is_weight else key] = layer.deployed().weight if is_weight else tensor  # type: ignore[operator]
        results = {n.removeprefix(prefix): r if isinstance(r, Coded) else r.detach() for n, r in found.results.items()}
        return Outcome(results, {n.removeprefix(prefix): p for n, p in found.patterns.items() if self.group == "prune"})
