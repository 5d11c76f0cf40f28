"""Counting multiply-accumulates (MACs): each layer's by a hook, and the whole model's by torch's operator counter."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.conv import _ConvTransposeNd
from torch.utils.flop_counter import FlopCounterMode

from paring.graph.calls import call, copy_of, in_mode
from paring.graph.channels.attention import opened_attention
from paring.graph.inputs import Inputs
from paring.graph.weights import WEIGHTED
from paring.layers.compressed import CompressedLayer, compressed_layers


def layer_macs(model: nn.Module, example_input: Inputs) -> tuple[dict[str, int], int]:
    """Return the MACs of each compressed layer that is called, and of the whole model, on `example_input`.

    Zeros count like any other weight: only removed channels lower these figures.
    """
    copy = copy_of(model).requires_grad_()  # without gradients, attention may take an uncounted fused path
    macs_by_layer: Counter[str] = Counter()

    def add_macs_of_call(name: str, layer: CompressedLayer, args: tuple[Tensor, ...], output: Tensor) -> None:
        # In a transposed conv, each input value is multiplied by all the weights of its channel. In a conv or a linear
        # layer, each output value takes one row of the weight.
        if isinstance(layer, _ConvTransposeNd):
            macs_by_layer[name] += args[0].numel() * layer.raw_weight.numel() // layer.in_channels
        elif isinstance(layer, WEIGHTED):
            macs_by_layer[name] += output.numel() * layer.raw_weight[0].numel()

    for name, layer in compressed_layers(copy).items():
        layer.register_forward_hook(partial(add_macs_of_call, name))
    counter = FlopCounterMode(display=False)
    with (
        in_mode(copy, training=False),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),  # attention as plain matrix products, which the counter sees
        opened_attention(copy),  # attention calls its inner layers, so that their hooks run
        counter,
    ):
        call(copy, example_input)
    return dict(macs_by_layer), counter.get_total_flops() // 2  # a multiply-accumulate is two operations
