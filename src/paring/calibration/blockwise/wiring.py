"""How a block's linear layers are connected, as one run of it shows."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paring.graph.blocks import Block, Reached, linear_layers
from paring.graph.calls import same_output


@dataclass
class Wiring:
    groups: list[list[str]]
    """The layers that share an input, in the order in which they run. One that does not run exactly once is in none."""
    writers: list[str]
    """The layers whose outputs are added to the residual stream as they are."""


@dataclass
class Seen:
    inputs: dict[str, Tensor]
    """[tokens, channels], for the first layer of each group."""
    streams: dict[str, Tensor]
    """The residual stream that each writer adds to."""
    output: Tensor | None = None


def wiring_of(block: Block, states: Tensor) -> Wiring:
    calls: list[tuple[str, Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for name, layer in (pair for pair in linear_layers(block.inner).items() if not hasattr(pair[1], "routed")):
            hooks.enter_context(layer.register_forward_hook(lambda _, x, y, n=name: calls.append((n, x[0], y.clone()))))
        added = (block(states) - states.to(block.device)).flatten()
    names, groups = [name for name, _, _ in calls], dict[int, list[str]]()
    calls = [call for call in calls if names.count(call[0]) == 1 and call[1].shape[:-1].numel() == states.shape[1]]
    for name, x, _ in calls:
        groups.setdefault(id(x), []).append(name)
    alike = {name: y.flatten() for name, _, y in calls if y.numel() == added.numel()}
    if not alike:
        return Wiring(list(groups.values()), [])
    terms = torch.stack(list(alike.values()), 1).cpu().double()
    chosen = torch.linalg.lstsq(terms, added.cpu().double()[:, None], driver="gelsd").solution[:, 0] > 0.5
    adds_up = same_output(states.flatten() + added.cpu(), states.flatten() + terms[:, chosen].sum(1).float())
    return Wiring(list(groups.values()), [name for name, used in zip(alike, chosen, strict=True) if used and adds_up])


def watch(block: Block, wiring: Wiring, states: Tensor, until: str | None = None) -> Seen:
    """Run the block, or only as far as the input of the layer `until`."""
    seen, stream = Seen({}, {}), states.to(block.device).flatten(0, -2)

    def before(name: str, x: Tensor) -> None:
        seen.inputs[name] = x.reshape(len(stream), -1)
        seen.streams |= {name: stream} if name in wiring.writers else {}
        if name == until:
            raise Reached

    def after(_: Any, __: Any, y: Tensor) -> None:
        nonlocal stream
        stream = stream + y.reshape(stream.shape)

    with ExitStack() as hooks, suppress(Reached):
        for name in (group[0] for group in wiring.groups):
            layer = block.inner.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, name=name: before(name, x[0])))
        for name in wiring.writers:
            hooks.enter_context(block.inner.get_submodule(name).register_forward_hook(after))
        seen.output = block(states)
    return seen
