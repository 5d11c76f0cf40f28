"""torch's `MultiheadAttention` with projections that can be quantized, or with fewer heads than fill its width."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.channels.read_weights import reads_as_calls


def has_plain_heads(module: nn.Module) -> bool:
    """One packed projection, and no extra key or value."""
    if not isinstance(module, nn.MultiheadAttention) or type(module).forward is not nn.MultiheadAttention.forward:
        return False
    return module._parameters.get("in_proj_weight") is not None and module.bias_k is None and not module.add_zero_attn


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


class NarrowAttention:
    """Set as the module's `forward`. It calls `out_proj` as a layer, so hooks see what the heads give."""

    def __init__(self, module: nn.MultiheadAttention) -> None:
        self.module = module

    def _project(self, x: Tensor, rows: slice) -> Tensor:
        bias = self.module.in_proj_bias
        return F.linear(x, self.module.in_proj_weight[rows], None if bias is None else bias[rows])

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
        module, batched = self.module, query.dim() == 3
        project = getattr(module, "project", self._project)
        width = module.num_heads * module.head_dim
        if query is key and key is value:
            parts = list(project(query, slice(None)).chunk(3, -1))
        else:
            parts = [project(x, slice(i * width, (i + 1) * width)) for i, x in enumerate((query, key, value))]
        parts = [x[None] if not batched else x if module.batch_first else x.transpose(0, 1) for x in parts]
        q, k, v = (torch.unflatten(x, -1, (module.num_heads, module.head_dim)).transpose(1, 2) for x in parts)

        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:
            mask = torch.unflatten(mask, 0, (q.shape[0], module.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint, and needs attn_mask")
        weights, rate = None, module.dropout * module.training
        if need_weights:
            scores = q @ k.mT * module.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate, module.training)
            mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, rate)
        output = module.out_proj(mixed.transpose(1, 2).flatten(2))
        if not batched:
            return output[0], None if weights is None else weights[0]
        return output if module.batch_first else output.transpose(0, 1), weights


def avoid_fused_encoders(model: nn.Module) -> None:
    """torch's fused encoder kernels read raw weights, and take the heads to fill the width."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


@contextmanager
def opened_attention(model: nn.Module) -> Iterator[None]:
    """Within, every attention calls its `out_proj`, and any layer whose weight it would only read."""
    closed = [module for module in model.modules() if has_plain_heads(module) and "forward" not in vars(module)]
    for module in closed:
        assert isinstance(module, nn.MultiheadAttention)
        vars(module)["forward"] = NarrowAttention(module)
    try:
        with reads_as_calls(model):
            yield
    finally:
        for module in closed:
            del vars(module)["forward"]
