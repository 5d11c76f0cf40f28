"""Running any method's callback on one block of a language model, as if that block were a model.

A method is a way to compress, and its `group` is its section of the config, such as "prune" or "quant". `backend`
writes the compressed model's file. A model's recipe is its record of what was compressed, and of what was skipped.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.selection import candidates
from paring.calibration.blockwise.work import BlockStep, Outcome, Work, under
from paring.callbacks.building import build_methods
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish
from paring.config.plugins import groups_without_block_solver, methods_in, solves_blocks
from paring.config.schema import Config
from paring.errors import NothingToDoError
from paring.graph.blocks import Block, States
from paring.graph.calls import copy_of
from paring.graph.trees import NamedTensors, first_tensor
from paring.layers.adoption import make_compressible
from paring.layers.compressed import compressed_layers
from paring.layers.coverage import OUTSIDE
from paring.layers.masks import keep_zeros
from paring.layers.plain import plain_state
from paring.layers.recipe import note_skipped, recipe_of
from paring.plugins.method import GROUPS
from paring.system.seeding import kept_generators, seed_everything
from paring.system.user_code import import_callable
from paring.targets.weights.backend import WeightsBackend


class _OneBlock(nn.Module):
    """Holds a copy of a block under the name that it has in the whole model.

    Globs and the user's functions then see each layer's full name.
    """

    def __init__(self, path: str, block: Block) -> None:
        super().__init__()
        self.path = path
        self.arguments = block.arguments  # the mask and the positions that the whole model would pass
        # For the path "model.layers.3", this makes the empty modules "model" and "model.layers" to hold the block.
        names = path.split(".")
        for depth in range(1, len(names)):
            self.set_submodule(".".join(names[:depth]), nn.Module())
        self.set_submodule(path, copy_of(block.inner))

    def forward(self, states: Tensor) -> Tensor:
        return first_tensor(self.get_submodule(self.path)(states, *self.arguments.args, **self.arguments.kwargs))


def _add_changes(outcome: Outcome, model: nn.Module, before: NamedTensors) -> None:
    """Add every tensor that has changed since the state `before`, and that the outcome does not have yet.

    An outcome lists a layer's weight under the layer's name, and any other tensor under its key in the state.
    """
    layers = compressed_layers(model)
    for key, tensor in plain_state(model).items():  # the state dict as the unconverted model would have it
        name = key.removesuffix(".weight")
        if key not in before or name in outcome.results or tensor.equal(before[key].cpu()):
            continue
        if name in layers:
            outcome.results[name] = layers[name].deployed().weight  # the weight that the layer computes with
        else:
            outcome.results[key] = tensor


def _callback_step(config: Config, group: str, backend: WeightsBackend, context: Context) -> BlockStep:
    """Return a function that runs the method in `group` on a block's copy, with its inputs as calibration data.

    That function takes the block's number, the block, its inputs, and the outcome of the methods that came before. It
    returns an `Outcome`, which has the new values of the block's tensors and their N:M patterns.
    """
    stack = backend.stack  # the whole model, taken apart into its blocks
    # `@first` and `@last` mean the whole model's first and last layer, and not those of each block.
    ends = {"@first": next(iter(stack.layers)), "@last": stack.head_name}
    section = dict(config.choice(group))
    if "exclude" in section:
        section["exclude"] = [ends.get(glob, glob) for glob in section["exclude"]]
    for key in ("ratios", "overrides"):
        if section.get(key):
            section[key] = {ends.get(glob, glob): value for glob, value in section[key].items()}
    # Every other method is switched off.
    config = config.changed(**{other: {"kind": "none"} for other in GROUPS} | {group: section})

    def step(index: int, block: Block, inputs: States, earlier: Outcome) -> Outcome:
        prefix = stack.prefix(index)
        model = _OneBlock(prefix.rstrip("."), block).requires_grad_()
        own_context = replace(context, train_batches=lambda: inputs, inputs_of=lambda states: states, trains=False)
        before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        make_compressible(model, own_context.example)  # converts its layers, so that they can take masks and quantizers
        for name in recipe_of(stack.model)["layers"]:
            # The layers of other blocks are noted as skipped by all methods. A glob that names one is then no error.
            if not name.startswith(prefix):
                note_skipped(model, name, "all", OUTSIDE)
        keep_zeros(model, config.keep_zeros or bool(earlier.patterns))  # an earlier method's pruning must stay
        with suppress(NothingToDoError), kept_generators(), torch.enable_grad():
            seed_everything(config.seed, "block", index)
            methods = build_methods(config)
            begin(methods, model, own_context)  # the one-off work before training; none follows here
            finish(methods)
        # Pass the notes on this block's skipped layers on to the whole model.
        for note in recipe_of(model).get("skipped", []):
            if note["name"].startswith(prefix):
                note_skipped(stack.model, **note)
        backend.require_writable(model, config.quant)
        outcome = backend.outcome_of(model)
        _add_changes(outcome, model, before)
        patterns = outcome.patterns if group == "prune" else {}
        # `under` takes the block's prefix off the names.
        return Outcome(under(prefix, outcome.results), under(prefix, patterns))

    return step


def work_for(config: Config, backend: WeightsBackend, context: Context) -> Work:
    """Return the work that the config's methods do on each block.

    Some methods have a solver, which is code of their own for compressing a single block. A method uses that if it can,
    and otherwise its ordinary callback.
    """
    work = Work(keep_zeros=config.keep_zeros)
    candidates(backend.stack.model)  # called for its effect: it lists the layers in the recipe
    work.callbacks = {
        group: _callback_step(config, group, backend, context) for group in groups_without_block_solver(config)
    }
    for method in methods_in(config):
        if method.solver and solves_blocks(method, config):
            # The solver's `plan` is the import path of a function, which adds the method's part to `work`.
            import_callable(method.solver.plan, f"{method.group}={method.kind}")(config, backend, work, context)
    return work
