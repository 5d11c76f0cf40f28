"""The experts of a mixture-of-experts model as ordinary linear layers.

transformers keeps the weights of all of a block's experts in two stacked tensors, `gate_up_proj` and `down_proj`.
"""

import re
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.graph.calls import same_output
from paring.graph.trees import NamedTensors

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")
"""Matches the name of an expert's layer. The groups are the module of all experts, the expert's number and the role."""


def _linear(weight: Tensor) -> nn.Linear:
    """Return a linear layer around `weight`. Its attribute `routed` says that it sees only its expert's tokens."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")  # so that no weight is allocated
    layer.weight = nn.Parameter(weight)
    cast(Any, layer).routed = True
    return layer


class Expert(nn.Module):
    """One gated feed-forward network: down(activation(gate(x)) * up(x))."""

    def __init__(self, gate_up: Tensor, down: Tensor, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = map(_linear, gate_up.chunk(2))
        self.down_proj = _linear(down)
        self.activation = activation

    def inner(self, x: Tensor) -> Tensor:
        """Return the input of `down_proj`."""
        return torch.mul(self.activation(self.gate_proj(x)), self.up_proj(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.inner(x))  # type: ignore[no-any-return]


class Experts(nn.ModuleList):
    """The experts of one block. They are called with the same arguments as transformers' module of stacked experts."""

    def forward(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Return, for each token, the weighted sum of its experts' outputs.

        `states` is [tokens, channels]. `chosen` has the numbers of each token's experts and `shares` has their weights,
        both as [tokens, experts for each token].
        """
        total = torch.zeros_like(states)
        for number in chosen.unique().tolist():
            tokens, columns = (chosen == number).nonzero(as_tuple=True)
            weighted = self[number](states[tokens]) * shares[tokens, columns, None]
            total = total.index_add(0, tokens, weighted.to(total))
        return total


@torch.no_grad()
def separate_experts(model: nn.Module) -> None:
    """Replace each module of stacked experts by `Experts`, if a trial shows that both give the same output.

    The weights are not copied: the new layers hold views of the stacked tensors.
    """
    for name, stacked in list(model.named_modules()):
        parameters = dict(stacked.named_parameters(recurse=False))
        if parameters.keys() != {"gate_up_proj", "down_proj"} or not hasattr(stacked, "act_fn"):
            continue
        gate_up, down = parameters["gate_up_proj"].detach(), parameters["down_proj"].detach()
        # Skip any other layout than `gate_up` as [experts, 2 x inner, channels], `down` as [experts, channels, inner].
        if gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            continue
        experts = Experts(Expert(*pair, stacked.get_submodule("act_fn")) for pair in zip(gate_up, down, strict=True))
        # The trial has two tokens. One goes to the first expert and the other to the last, each with the weight 1.
        states = torch.linspace(-3, 3, 2 * down.shape[1]).reshape(2, -1).to(down)
        chosen = torch.tensor([[0], [len(down) - 1]], device=down.device)
        shares = states.new_ones(2, 1)
        if same_output(stacked(states, chosen, shares), experts(states, chosen, shares)):
            model.set_submodule(name, experts)


def stacked_again(state: NamedTensors) -> NamedTensors:
    """Stack the experts' weights in `state` as transformers holds them. `state` is changed in place, and returned."""
    # An owner is the module that holds one block's experts, such as "layers.0.mlp.experts".
    for owner in {match[1] for match in map(EXPERT.match, state) if match}:
        count = sum(key.startswith(f"{owner}.") for key in state) // 3  # each expert has three weights
        gate, up, down = (
            torch.stack([state.pop(f"{owner}.{number}.{role}_proj.weight") for number in range(count)])
            for role in ("gate", "up", "down")
        )
        state[f"{owner}.gate_up_proj"] = torch.cat([gate, up], 1)
        state[f"{owner}.down_proj"] = down
    return state
