"""A short tuning of a whole block by gradient descent, which sees errors that no single layer's fit can see.

On SmolLM2-135M, neither AWQ's scaling nor a tuning of all scales end to end gained enough on top of this to be offered.
Folded random rotations gained little too, and they untie the head from the embedding, which makes the file larger.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from paring.graph.blocks import Block, States
from paring.graph.weights import transposed_if_needed
from paring.system.seeding import generator_for

Tunable = tuple[Tensor, Callable[[Tensor], Tensor]]
"""A pair for one layer: the values to tune, and a function that computes the layer's weight from those values.

The values start at zero. Since the optimizer is Adam, each step moves them by about the learning rate.
"""
_WARMUP_STEPS = 4


def token_weights(states: Tensor) -> Tensor:
    """Return how much each token's error counts, which is one over the token's root mean square.

    An error is thus measured against the token's own size, just as the next norm will scale it. That matters because a
    few tokens are a thousand times larger than the rest.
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
    """Move the values of `tunables` so that the block turns the `inputs` into the `targets`.

    `tunables` has an entry for each layer to tune, by the layer's name in the block. `inputs` and `targets` have the
    hidden states of each window, which is one run of tokens. Each step takes one window, and `rate` is the learning
    rate. The block itself stays as it is.
    """
    # A CPU without these instructions emulates bfloat16, which is slower than float32.
    in_bfloat16 = block.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    values = [value.requires_grad_() for value, _ in tunables.values()]
    optimizer = torch.optim.Adam(values, rate, betas=(0.9, 0.99), eps=1e-14, fused=True)
    # The windows' numbers, shuffled anew for each epoch. `generator_for` makes a generator seeded by its arguments.
    order = torch.cat([torch.randperm(len(inputs), generator=generator_for("block", epoch)) for epoch in range(epochs)])
    with torch.enable_grad():
        for step, window in enumerate(order.tolist()):
            # The learning rate rises over the first few steps, and then falls in a straight line towards zero.
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / _WARMUP_STEPS, 1 - step / len(order))
            # `block.inner` is the module that `block` wraps. These weights stand in for its own during this one call.
            # Some layers store their weight as [inputs, outputs], and so need it transposed.
            weights = {
                f"inner.{name}.weight": transposed_if_needed(block.inner.get_submodule(name), weight_for(value))
                for name, (value, weight_for) in tunables.items()
            }
            target = targets[window].to(block.device)
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
                output = torch.func.functional_call(block, weights, inputs[window])
            # The loss is the mean squared error, with each token's error relative to its size.
            ((output - target) * token_weights(target)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
