"""How the linear layers of a transformer's block are connected, as one run of it shows.

In a Llama block, the groups of layers that read the same input are [q_proj, k_proj, v_proj], [o_proj], [gate_proj,
up_proj] and [down_proj]. The layers that write to the residual stream are o_proj and down_proj.

`states` are the hidden states that enter the block, and `block.inner` is the module that a `Block` wraps.
"""

from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from paring.graph.blocks import Block, Reached, linear_layers
from paring.graph.calls import same_output
from paring.graph.trees import NamedTensors
from paring.layers.watching import hooked


@dataclass
class Wiring:
    """Which of a block's linear layers read the same input, and which write to the residual stream."""

    groups: list[list[str]]
    """Each group has the layers that share one input. Groups are in the order in which they run.

    A layer that does not run exactly once, on all the tokens, is in no group.
    """
    writers: list[str]
    """The layers whose outputs are added to the residual stream unchanged."""


@dataclass
class Recording:
    """What `watch` recorded of one run of a block."""

    inputs: NamedTensors
    """The input of each group as [tokens, channels], under the name of the group's first layer."""
    streams: NamedTensors
    """The residual stream that each writer adds to."""
    output: Tensor = field(init=False)
    """The block's output. It is not set if `watch` stopped the run early."""


def _writers(outputs: NamedTensors, states: Tensor, added: Tensor) -> list[str]:
    """Return the layers whose `outputs` sum to what the block `added` to `states`, or an empty list if no layers do.

    All the tensors are flat. A least-squares fit gives each writer a coefficient of 1, and every other layer 0.
    """
    if not outputs:
        return []
    terms = torch.stack(list(outputs.values()), 1).cpu().double()
    is_writer = torch.linalg.lstsq(terms, added.double()[:, None], driver="gelsd").solution[:, 0] > 0.5
    # The fit always has a solution, so give up if these layers do not really give the block's output.
    if not same_output(states + added, states + terms[:, is_writer].sum(1).float()):
        return []
    return list(compress(outputs, is_writer))


def wiring_of(block: Block, states: Tensor) -> Wiring:
    """Find the block's wiring by running it on `states`, which are [1, tokens, channels].

    The layers of a mixture's experts, which have the attribute `routed`, are left out.
    """
    calls = defaultdict(list)  # for each layer, the input and the output of each of its calls

    def record(name: str, _: object, args: tuple[Tensor], output: Tensor) -> None:
        calls[name].append((args[0], output.clone()))

    layers = linear_layers(block.inner).items()
    with hooked({layer: partial(record, name) for name, layer in layers if not hasattr(layer, "routed")}):
        added = (block(states) - states.to(block.device)).flatten().cpu()
    groups: dict[int, list[str]] = {}  # by the identity of the tensor that the layers read
    outputs = {}  # those that have the size of the residual stream, and so may be added to it
    for name, (first_call, *later_calls) in calls.items():
        layer_input, layer_output = first_call
        if not later_calls and layer_input.shape[:-1].numel() == states.shape[1]:  # it ran once, on all the tokens
            groups.setdefault(id(layer_input), []).append(name)
            if layer_output.numel() == added.numel():
                outputs[name] = layer_output.flatten()
    return Wiring(list(groups.values()), _writers(outputs, states.flatten(), added))


def watch(block: Block, wiring: Wiring, states: Tensor, until: str | None = None) -> Recording:
    """Run the block, or only as far as the input of the layer `until`, and record what its layers read."""
    recorded = Recording(inputs={}, streams={})
    stream = states.to(block.device).flatten(0, -2)

    def record_input(name: str, _: object, args: tuple[Tensor]) -> None:
        recorded.inputs[name] = args[0].reshape(len(stream), -1)
        if name in wiring.writers:
            recorded.streams[name] = stream
        if name == until:
            raise Reached  # ends the forward pass, and is suppressed below

    def add_to_stream(_: object, __: object, output: Tensor) -> None:
        nonlocal stream
        stream = stream + output.reshape(stream.shape)

    with ExitStack() as hooks, suppress(Reached):
        for first, *_ in wiring.groups:  # the group's other layers read the same input
            layer = block.inner.get_submodule(first)
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, first)))
        for name in wiring.writers:
            hooks.enter_context(block.inner.get_submodule(name).register_forward_hook(add_to_stream))
        recorded.output = block(states)
    return recorded
