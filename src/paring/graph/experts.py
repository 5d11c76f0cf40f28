"""A mixture's experts as ordinary linear layers, in place of the two stacked tensors that transformers keeps."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from paring.graph.calls import same_output
from paring.graph.trees import NamedTensors

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")
"""Matches the name of an expert's layer."""


def _linear(weight: Tensor) -> nn.Linear:
    """Return a linear layer around `weight`, marked as one that sees only the tokens routed to it."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    vars(layer)["routed"] = True
    return layer


class Expert(nn.Module):
    """One gated feed-forward network: down(activation(gate(x)) * up(x))."""

    def __init__(self, gate_up: Tensor, down: Tensor, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = map(_linear, (*gate_up.chunk(2), down))
        self.activation = activation

    def inner(self, x: Tensor) -> Tensor:
        """Return the input of `down_proj`."""
        return torch.mul(self.activation(self.gate_proj(x)), self.up_proj(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.inner(x))  # type: ignore[no-any-return]


class Experts(nn.ModuleList):
    """The experts of one block, which are called as the stacked ones are."""

    def forward(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts: `chosen` has their numbers, and `shares` their weights."""
        total = torch.zeros_like(states)
        for number in chosen.unique().tolist():
            tokens, slots = (chosen == number).nonzero(as_tuple=True)
            weighted = self[number](states[tokens]) * shares[tokens, slots, None]
            total = total.index_add(0, tokens, weighted.to(total))
        return total


@torch.no_grad()
def separate_experts(model: nn.Module) -> None:
    """Replace each module of stacked experts that computes what `Experts` does. The weights are not copied."""
    for name, fused in list(model.named_modules()):
        own = dict(fused.named_parameters(recurse=False))
        if own.keys() != {"gate_up_proj", "down_proj"} or not hasattr(fused, "act_fn"):
            continue
        gate_up, down = own["gate_up_proj"].detach(), own["down_proj"].detach()
        if gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            continue
        experts = Experts(Expert(*pair, fused.get_submodule("act_fn")) for pair in zip(gate_up, down, strict=True))
        states = torch.linspace(-3, 3, 2 * down.shape[1]).reshape(2, -1).to(down)
        chosen = torch.tensor([[0], [len(down) - 1]], device=down.device)
        shares = states.new_ones(2, 1)
        if same_output(fused(states, chosen, shares), experts(states, chosen, shares)):
            model.set_submodule(name, experts)


def stacked_again(state: NamedTensors) -> NamedTensors:
    """Return a state dict with the experts' weights as transformers holds them."""
    for owner in {found[1] for found in map(EXPERT.match, state) if found}:
        count = sum(key.startswith(f"{owner}.") for key in state) // 3
        gate, up, down = (
            torch.stack([state.pop(f"{owner}.{number}.{role}_proj.weight") for number in range(count)])
            for role in ("gate", "up", "down")
        )
        state[f"{owner}.gate_up_proj"] = torch.cat([gate, up], 1)
        state[f"{owner}.down_proj"] = down
    return state
