"""Writing some of torch's operators in ways that XNNPACK can take. Each replacement computes the same values.

A replacement that returns `NotImplemented` leaves its operator as it is. An operator that XNNPACK does not take runs
on one of ExecuTorch's "portable" kernels, which are far slower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_MASKED = -1e30  # added to a masked score, in place of minus infinity, so that no softmax gives NaN


def _hardsigmoid(x: Tensor) -> Tensor:
    # torch's own decomposition adds the integer 3, whose conversion to a float needs a portable kernel.
    return (x * (1 / 6) + 0.5).clamp(0.0, 1.0)


def _mean(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Write a mean over an image's height and width with `keepdim=True`, since XNNPACK takes it only in that form."""
    is_over_positions = x.dim() == 4 and sorted(axis % 4 for axis in axes or ()) == [2, 3]
    if keepdim or dtype is not None or not is_over_positions:
        return NotImplemented
    return x.mean((2, 3), keepdim=True).flatten(1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Compute scaled dot-product attention with two products and a softmax.

    A query whose keys are all masked must get an output of zeros. torch's own decomposition finds such queries by
    searching all the scores, on portable kernels. Here they are found from the mask alone.
    """
    if is_causal or enable_gqa or dropout_p:
        return NotImplemented
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = (query * scale) @ key.mT
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.is_floating_point():
        is_visible = (attn_mask != -torch.inf).float()
        addend = attn_mask.clamp_min(_MASKED)
    else:
        is_visible = attn_mask.float()
        addend = (1.0 - is_visible) * _MASKED
    output = (scores + addend).softmax(-1) @ value
    sees_any_key = is_visible.amax(-1, keepdim=True)  # 1 or 0, for each query
    return output * sees_any_key


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _aten.hardsigmoid.default: _hardsigmoid,
    _aten.mean.dim: _mean,
    _aten.scaled_dot_product_attention.default: _attention,
}
