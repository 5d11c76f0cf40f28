"""A forward for torch's `MultiheadAttention` that allows quantized projections, and works after heads are removed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.channels.read_weights import reads_as_calls
from paring.graph.patching import with_forwards


def has_plain_heads(module: nn.Module) -> TypeGuard[nn.MultiheadAttention]:
    """Return whether the module is torch's own attention, with one packed projection and no extra key or value."""
    if not isinstance(module, nn.MultiheadAttention) or type(module).forward is not nn.MultiheadAttention.forward:
        return False
    return module._parameters.get("in_proj_weight") is not None and module.bias_k is None and not module.add_zero_attn


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """Return the mask as numbers to add to the scores: minus infinity where a boolean one is true."""
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


@dataclass(eq=False)
class NarrowAttention:
    """Stands in for the `forward` of a `MultiheadAttention`, whose heads may be narrower in total than `embed_dim`.

    Unlike torch's forward, it calls `out_proj` as a layer, so that layer's hooks see the heads' outputs.
    """

    module: nn.MultiheadAttention

    def _project(self, x: Tensor, rows: slice) -> Tensor:
        bias = self.module.in_proj_bias
        return F.linear(x, self.module.in_proj_weight[rows], None if bias is None else bias[rows])

    def _heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the projected queries, keys and values, each as [batch, heads, length, width of a head]."""
        module = self.module
        project = getattr(module, "project", self._project)  # an export gives the module a projection of its own
        width = module.num_heads * module.head_dim
        if query is key and key is value:  # self-attention, for which one product gives all three
            projected = list(project(query, slice(None)).chunk(3, -1))
        else:
            projected = [project(x, slice(i * width, (i + 1) * width)) for i, x in enumerate((query, key, value))]
        if query.dim() != 3:  # there is no batch axis
            projected = [x[None] for x in projected]
        elif not module.batch_first:
            projected = [x.transpose(0, 1) for x in projected]
        return [torch.unflatten(x, -1, (module.num_heads, module.head_dim)).transpose(1, 2) for x in projected]

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and any attention weights. The arguments are those of `MultiheadAttention.forward`."""
        module = self.module
        q, k, v = self._heads(query, key, value)
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:  # [batch x heads, queries, keys]
            mask = torch.unflatten(mask, 0, (q.shape[0], module.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]  # the same for all heads and queries
            mask = padding if mask is None else mask + padding
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint, and needs attn_mask")
        weights = None
        dropout_rate = module.dropout if module.training else 0.0
        if need_weights:
            scores = q @ k.mT * module.head_dim**-0.5
            if mask is not None:
                scores = scores + mask
            weights = F.dropout(scores.softmax(-1), dropout_rate, module.training)
            mixed = weights @ v
            if average_attn_weights:
                weights = weights.mean(1)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_rate)
        output = module.out_proj(mixed.transpose(1, 2).flatten(2))
        if query.dim() != 3:  # remove the batch axis that `_heads` added
            return output[0], None if weights is None else weights[0]
        return output if module.batch_first else output.transpose(0, 1), weights


def avoid_fused_encoders(model: nn.Module) -> None:
    """Switch off torch's fused encoder kernels. They read raw weights, and assume that the heads fill `embed_dim`."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # torch takes its fused path only if this flag is set
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


@contextmanager
def opened_attention(model: nn.Module) -> Iterator[None]:
    """Within this context, make each attention call its inner layers, so that hooks see their inputs and outputs.

    Otherwise an attention only reads the weights of such layers, as torch's does with `out_proj`.
    """
    unpatched = [module for module in model.modules() if has_plain_heads(module) and "forward" not in vars(module)]
    with reads_as_calls(model), with_forwards({module: NarrowAttention(module) for module in unpatched}):
        yield
