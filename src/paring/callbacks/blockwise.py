"""Running any method's callback on one block of a language model, as if that block were a model."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.selection import candidates
from paring.calibration.blockwise.work import Outcome, Work, under
from paring.callbacks.building import build_methods
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish
from paring.config.plugins import methods_in, solves_blocks, through_callbacks
from paring.config.schema import Config
from paring.errors import NothingToDoError
from paring.graph.blocks import Block, States
from paring.graph.calls import copy_of
from paring.graph.trees import NamedTensors, first_tensor
from paring.layers.adoption import make_compressible
from paring.layers.compressed import CompressedLayer
from paring.layers.coverage import OUTSIDE
from paring.layers.masks import keep_zeros
from paring.layers.plain import plain_state
from paring.layers.recipe import note_skipped, recipe_of
from paring.plugins.method import GROUPS
from paring.system.seeding import kept_generators, seed_everything
from paring.system.user_code import import_callable
from paring.targets.weights.backend import WeightsBackend


class _OneBlock(nn.Module):
    """Holds a copy of a block under its name in the model, so that globs and a user's functions see that name."""

    def __init__(self, path: str, block: Block) -> None:
        super().__init__()
        self.path = path
        self.arguments = block.arguments
        names = path.split(".")
        for depth in range(1, len(names)):
            self.set_submodule(".".join(names[:depth]), nn.Module())
        self.set_submodule(path, copy_of(block.inner))

    def forward(self, states: Tensor) -> Tensor:
        return first_tensor(self.get_submodule(self.path)(states, *self.arguments.args, **self.arguments.kwargs))


class BlockCallback:
    """Runs the method that the config names in `group` on one block, with the block's inputs as calibration data."""

    def __init__(self, config: Config, group: str, backend: WeightsBackend, context: Context) -> None:
        self.group = group
        self.backend = backend
        self.context = context
        self.stack = stack = backend.stack
        # These mean the ends of the whole model, and not those of each block.
        ends = {"@first": next(iter(stack.layers(0))), "@last": stack.ends[1]}
        section = dict(config.choice(group))
        if "exclude" in section:
            section["exclude"] = [ends.get(glob, glob) for glob in section["exclude"]]
        for key in ("ratios", "overrides"):
            if section.get(key):
                section[key] = {ends.get(glob, glob): value for glob, value in section[key].items()}
        self.config = config.changed(**{other: {"kind": "none"} for other in GROUPS} | {group: section})

    def __call__(self, index: int, block: Block, inputs: States, earlier: Outcome) -> Outcome:
        path = f"{self.stack.path}.{index}"
        prefix = f"{path}."
        model = _OneBlock(path, block).requires_grad_()
        context = replace(self.context, train_batches=lambda: inputs, inputs_of=lambda states: states, trains=False)
        before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        make_compressible(model, context.example)
        for name in recipe_of(self.stack.model)["layers"]:
            if not name.startswith(prefix):  # so that a glob may name a layer of another block
                note_skipped(model, name, "all", OUTSIDE)
        keep_zeros(model, self.config.keep_zeros or bool(earlier.patterns))
        with suppress(NothingToDoError), kept_generators(), torch.enable_grad():
            seed_everything(self.config.seed, "block", index)
            methods = build_methods(self.config)
            begin(methods, model, context)
            finish(methods)
        for note in recipe_of(model).get("skipped", []):
            if note["name"].startswith(prefix):
                note_skipped(self.stack.model, **note)
        return self._outcome(model, before, prefix)

    def _outcome(self, model: nn.Module, before: NamedTensors, prefix: str) -> Outcome:
        """Return the compressed layers, and all else that differs from the state `before`, by names in the block."""
        self.backend.require_writable(model, self.config.quant)
        found = self.backend.outcome_of(model)
        for key, tensor in plain_state(model).items():
            if key not in before or key.removesuffix(".weight") in found.results or tensor.equal(before[key].cpu()):
                continue
            name = key.rpartition(".")[0]
            layer = model.get_submodule(name)
            if isinstance(layer, CompressedLayer) and key.endswith(".weight"):
                found.results[name] = layer.deployed().weight
            else:
                found.results[key] = tensor
        patterns = found.patterns if self.group == "prune" else {}
        return Outcome(under(prefix, found.results), under(prefix, patterns))


def work_for(config: Config, backend: WeightsBackend, context: Context) -> Work:
    """Return what the config's methods do to each block: through their own solvers, or else their callbacks."""
    work = Work(keep_zeros=config.keep_zeros)
    candidates(backend.stack.model)
    work.callbacks = {group: BlockCallback(config, group, backend, context) for group in through_callbacks(config)}
    for method in methods_in(config):
        if method.solver is not None and solves_blocks(method, config):
            import_callable(method.solver.plan, f"{method.group}={method.kind}")(config, backend, work, context)
    return work
