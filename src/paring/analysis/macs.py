"""Counting multiply-accumulates, with torch's own operator counter."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from paring.graph.calls import call, copy_of, in_mode
from paring.graph.inputs import Inputs
from paring.layers.compressed import compressed_layers


def layer_macs(model: nn.Module, example_input: Inputs) -> tuple[dict[str, int], int]:
    """The MACs of each compressed layer that is called, and of the whole model, on `example_input`.

    Zeros count like any other weight: only removed channels lower these figures.
    """
    twin = copy_of(model).requires_grad_()  # with gradients, attention takes no fused, uncounted path
    counts: dict[str, int] = {}

    def count(name: str, weight: Tensor, output: object) -> None:
        if isinstance(output, Tensor):
            counts[name] = counts.get(name, 0) + output.numel() * weight[0].numel()

    for name, layer in compressed_layers(twin).items():
        layer.register_forward_hook(lambda m, _, output, name=name: count(name, m.raw_weight, output))
    counter = FlopCounterMode(display=False)
    with in_mode(twin, training=False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        call(twin, example_input)
    return counts, counter.get_total_flops() // 2
