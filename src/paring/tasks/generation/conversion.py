"""Converting transformers' BART, Marian and Whisper, which name their layers alike, into the blocks of `blocks.py`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paring.tasks.generation.blocks import Attention, CrossAttention, FeedForward, SelfAttention


def plain_embedding(weight: Tensor) -> nn.Embedding:
    """Return an ordinary embedding with this weight. A parameter is not copied, so it stays tied to any head."""
    rows, width = weight.shape
    table = nn.Embedding(rows, width, device="meta")
    table.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.detach().clone())
    return table


@torch.no_grad()
def _attention(kind: type[Attention], original: Any, norm: nn.Module, norm_first: bool) -> Attention:
    for parameter in original.q_proj.parameters():  # an `Attention` does not scale its scores itself
        parameter *= original.scaling
    projections = [original.q_proj, original.k_proj, original.v_proj, original.out_proj]
    return kind(projections, original.head_dim, norm, norm_first=norm_first)


def blocks_of(stack: Any, *, norm_first: bool) -> Iterator[nn.Module]:
    """Yield the blocks of an encoder or a decoder, in order. They reuse its layers, and change the queries' weights."""
    for layer in stack.layers:
        yield _attention(SelfAttention, layer.self_attn, layer.self_attn_layer_norm, norm_first)
        if hasattr(layer, "encoder_attn"):
            yield _attention(CrossAttention, layer.encoder_attn, layer.encoder_attn_layer_norm, norm_first)
        yield FeedForward(layer.fc1, layer.activation_fn, layer.fc2, layer.final_layer_norm, norm_first=norm_first)
