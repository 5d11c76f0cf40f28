"""How much the rounding of each layer would add to the divergence, from one backward pass through the model.

With g the gradient of a sampled token's log-probability at a layer's outputs, an error E in its weight adds about
1/2 sum over o, i of mean(g_o^2) E_oi^2 c_i. The cost c_i of input i is what remains after error compensation.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.calibration.blockwise.layer_fits import LayerStats
from paring.calibration.blockwise.window_scores import POSITIONS, first_states, through
from paring.calibration.moments import Moments
from paring.formats.coded import Format
from paring.graph.blocks import Stack, linear_layers
from paring.graph.spool import Spool
from paring.graph.weights import turned
from paring.system.progress import Progress, counted
from paring.system.seeding import generator_for

_ROWS = 64  # of a weight, on which each format is tried


@dataclass
class Sensitivity:
    whole: float
    """The divergence from an error as large as the weight itself."""
    costs: Tensor

    def of(self, weight: Tensor, form: Format) -> float:
        rows = weight[:: -(-len(weight) // _ROWS)].float().contiguous()
        error = form.coded(rows, form.fitted(rows, self.costs)).weight() - rows
        return self.whole * float(
            (error.square() @ self.costs).sum() / (rows.square() @ self.costs).sum().clamp_min(1e-30)
        )


@contextmanager
def _observed(
    layers: Mapping[str, nn.Linear], harms: dict[str, Sensitivity], tokens: int, damping: float
) -> Iterator[None]:
    """Add the harm of each of these layers, from the passes that run within."""
    moments: dict[str, Moments] = defaultdict(Moments)
    squares: dict[str, Any] = defaultdict(float)

    def seen(name: str, x: Tensor, y: Tensor) -> None:
        moments[name].add(x.detach().reshape(1, -1, x.shape[-1]))
        y.register_hook(lambda g: squares.update({name: squares[name] + g.reshape(-1, g.shape[-1]).square().sum(0)}))

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(lambda _, x, y, name=name: seen(name, x[0], y)))
        yield
    for name, square in squares.items():
        costs = LayerStats.of(moments.pop(name), 0.01, damping).uncompensated
        whole = square @ (turned(layers[name], layers[name].weight).square() @ costs) / (2 * tokens)
        harms[name] = Sensitivity(float(whole), costs.cpu())


@torch.no_grad()
def sensitivities_of(
    stack: Stack, windows: Tensor, damping: float, scratch: Path | None, progress: Progress
) -> dict[str, Sensitivity]:
    """Return the harm of each linear layer that runs, and of the embedding. `damping` is a fit's `sample_damping`."""
    inputs: list[Sequence[Tensor]] = [first_states(stack, windows, scratch)]
    for index in counted(range(len(stack)), "Measuring sensitivity, forward", progress):
        inputs.append(Spool(through(stack, inputs[-1], [index], scratch), scratch, in_memory=False))
    harms, (embedding, head), draws = dict[str, Sensitivity](), stack.ends, generator_for("harms")

    def last_gradient(states: Tensor) -> Tensor:
        logits = stack.logits(states := states.clone().requires_grad_())[0]
        drawn = torch.multinomial(logits.detach().softmax(1).cpu(), 1, generator=draws)[:, 0].to(logits.device)
        return torch.autograd.grad(F.cross_entropy(logits, drawn, reduction="sum"), states)[0]

    with (
        stack.head_on_device(),
        _observed({head: stack.model.get_output_embeddings()}, harms, windows.numel(), damping),
    ):
        gradients = Spool(
            (torch.cat([*map(last_gradient, states.split(POSITIONS, 1))], 1) for states in inputs.pop()), scratch
        )
    for index in counted(range(len(stack))[::-1], "Measuring sensitivity, backward", progress):
        block, later, gradients = stack.block(index, windows.shape[1]), gradients, Spool((), scratch)
        with _observed(linear_layers(block.inner, f"{stack.path}.{index}"), harms, windows.numel(), damping):
            for states, gradient in zip(inputs[index], later, strict=True):
                output = block(states := states.clone().requires_grad_())
                gradients.append(torch.autograd.grad(output, states, gradient.to(output))[0])
    whole = sum(float((g * x).square().sum()) for g, x in zip(gradients, inputs[0], strict=True)) / (
        2 * windows.numel()
    )
    harms[embedding] = Sensitivity(whole, torch.ones(stack.model.get_input_embeddings().weight.shape[1]))
    return harms
