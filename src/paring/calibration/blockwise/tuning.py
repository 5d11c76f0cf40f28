"""A short reconstruction of a whole block by gradient descent, which sees what no single layer's fit does."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from paring.graph.blocks import Block, States
from paring.graph.weights import transposed_if_needed
from paring.system.seeding import generator_for

Tunable = tuple[Tensor, Callable[[Tensor], Tensor]]
"""Values that start at zero and move by about the rate in a step, and the layer's weight for them."""
_WARMUP_STEPS = 4


def token_weights(states: Tensor) -> Tensor:
    """Return one over each token's root mean square.

    Errors count against each token's own size, as the next norm has it. A few tokens are a thousand times larger.
    """
    return states.square().mean(-1, keepdim=True).add(1e-12).rsqrt()


def tune(
    block: Block,
    tunables: Mapping[str, Tunable],
    inputs: States,
    targets: States,
    *,
    epochs: int,
    rate: float,
) -> None:
    """Move the values of `tunables` so that the block gives the `targets`, one window at a time.

    The block itself stays as it is.
    """
    # On other CPUs bfloat16 is emulated, and slower than float32.
    halved = block.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    values = [value.requires_grad_() for value, _ in tunables.values()]
    optimizer = torch.optim.Adam(values, rate, betas=(0.9, 0.99), eps=1e-14, fused=True)
    order = torch.cat([torch.randperm(len(inputs), generator=generator_for("block", epoch)) for epoch in range(epochs)])
    with torch.enable_grad():
        for step, window in enumerate(order.tolist()):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / _WARMUP_STEPS, 1 - step / len(order))
            weights = {
                f"inner.{name}.weight": transposed_if_needed(block.inner.get_submodule(name), weight_for(value))
                for name, (value, weight_for) in tunables.items()
            }
            target = targets[window].to(block.device)
            with torch.autocast("cpu", torch.bfloat16, enabled=halved):
                output = torch.func.functional_call(block, weights, inputs[window])
            ((output - target) * token_weights(target)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
