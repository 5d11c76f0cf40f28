"""How much the rounding of each layer would add to the divergence, from one backward pass through the model.

The divergence is the KL divergence of a language model's next-token probabilities from the dense model's.

Let g be the gradient, at a layer's outputs, of the log-probability of a token that is sampled from the model. An error
E in the layer's weight then adds about

    1/2 * sum over outputs o and inputs i of mean(g[o]^2) * E[o, i]^2 * c[i]

to the divergence. c[i] is what an error at input i still costs after the other weights have made up for it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.calibration.blockwise.layer_fits import LayerStats
from paring.calibration.blockwise.window_scores import POSITIONS_AT_ONCE, states_between_blocks
from paring.calibration.moments import Moments
from paring.formats.coded import Format
from paring.graph.blocks import Stack, linear_layers, weight_of
from paring.graph.spool import Spool
from paring.layers.watching import hooked
from paring.system.progress import Progress, counted
from paring.system.seeding import generator_for

_MOST_ROWS = 64  # each format is tried on at most this many rows of a weight


@dataclass
class Sensitivity:
    """How much an error in one layer's weight adds to the divergence."""

    full_divergence: float
    """The divergence from an error as large as the weight itself."""
    costs: Tensor
    """The cost c[i] of each input."""

    def of(self, weight: Tensor, form: Format) -> float:
        """Return the divergence from rounding the weight to this format, estimated from evenly spaced rows of it."""
        rows = weight[:: math.ceil(len(weight) / _MOST_ROWS)].float().contiguous()
        # `fitted` chooses the format's scales, `coded` rounds to them, and `weight` gives the rounded floats.
        error = form.coded(rows, form.fitted(rows, self.costs)).weight() - rows
        share = (error.square() @ self.costs).sum() / (rows.square() @ self.costs).sum().clamp_min(1e-30)
        return self.full_divergence * float(share)


Sensitivities = dict[str, Sensitivity]
"""The sensitivity of each layer, by its name."""


@contextmanager
def _measuring(
    layers: Mapping[str, nn.Linear], results: Sensitivities, tokens: int, sample_damping: float
) -> Iterator[None]:
    """Watch the forward and backward passes within this context, and then add each layer's sensitivity to `results`.

    `tokens` counts the tokens of all those passes. `sample_damping` * inputs / tokens is added to a Hessian's damping.
    """
    moments: dict[str, Moments] = defaultdict(Moments)
    squared_gradients: dict[str, Any] = defaultdict(float)

    def add_gradient(name: str, gradient: Tensor) -> None:
        squared_gradients[name] += gradient.flatten(0, -2).square().sum(0)

    def add_input(name: str, _: object, args: tuple[Tensor], output: Tensor) -> None:
        # Add the layer's input to its moments, and have the backward pass record the gradient at its output.
        moments[name].add(args[0].detach().flatten(0, -2)[None])
        output.register_hook(partial(add_gradient, name))

    with hooked({layer: partial(add_input, name) for name, layer in layers.items()}), torch.enable_grad():
        yield
    for name, gradient_squares in squared_gradients.items():
        costs = LayerStats.of(moments.pop(name), sample_damping).input_costs  # c[i] in the formula above
        # This is the formula with the weight itself as the error E. Dividing by `tokens` makes the sum of g^2 a mean.
        full_divergence = gradient_squares @ (weight_of(layers[name]).square() @ costs) / (2 * tokens)
        results[name] = Sensitivity(float(full_divergence), costs.cpu())


@torch.no_grad()
def sensitivities_of(
    stack: Stack, windows: Tensor, sample_damping: float, scratch: Path | None, progress: Progress
) -> Sensitivities:
    """Return the sensitivity of each linear layer that runs, and of the embedding.

    `stack` is the model, which is run one block at a time, and `windows` are the tokens, as [windows, length].
    `sample_damping` is passed to `_measuring`. Hidden states wait on disk, in the folder `scratch`.
    """
    blocks = stack.numbers
    # For each block, its input for each window. A last entry has the last block's output, which is the head's input.
    inputs = states_between_blocks(stack, windows, counted(blocks, "Measuring sensitivity, forward", progress), scratch)
    results: Sensitivities = {}
    embedding, head = stack.ends  # the names of these two layers
    tokens = windows.numel()
    token_generator = generator_for("harms")  # the word is only the seed of this random generator

    def head_gradient(states: Tensor) -> Tensor:
        """Sample a next token at each position, and return the gradient of their summed loss at the head's input."""
        states = states.clone().requires_grad_()
        logits = stack.logits(states)[0]
        probabilities = logits.detach().softmax(1).cpu()  # the generator is on the CPU
        drawn = torch.multinomial(probabilities, 1, generator=token_generator)[:, 0].to(logits.device)
        return torch.autograd.grad(F.cross_entropy(logits, drawn, reduction="sum"), states)[0]

    with stack.head_on_device(), _measuring({head: stack.head}, results, tokens, sample_damping):
        # A `Spool` is a list that overflows to disk. The head takes a few positions at a time, since logits are large.
        gradients = Spool(
            (torch.cat([*map(head_gradient, states.split(POSITIONS_AT_ONCE, 1))], 1) for states in inputs.pop()),
            scratch,
        )
    for index in counted(blocks[::-1], "Measuring sensitivity, backward", progress):
        block = stack.block(index)
        output_gradients = gradients
        gradients = Spool((), scratch)
        with _measuring(linear_layers(block.inner, f"{stack.path}.{index}"), results, tokens, sample_damping):
            for window, gradient in zip(inputs[index], output_gradients, strict=True):
                states = window.clone().requires_grad_()
                output = block(states)
                gradients.append(torch.autograd.grad(output, states, gradient.to(output))[0])
    # The gradients have now reached the first block's inputs, which stand for the embedding's outputs. An embedding's
    # output is a row of its weight, so an error as large as the weight is an error as large as that output.
    squares = sum(float((gradient * x).square().sum()) for gradient, x in zip(gradients, inputs[0], strict=True))
    width = stack.model.get_input_embeddings().weight.shape[1]
    results[embedding] = Sensitivity(squares / (2 * tokens), torch.ones(width))
    return results
