"""The residual blocks of a transformer with an encoder and a decoder.

Each attention and each feed-forward network is a block of its own, so that `shrink=blocks` can remove it alone. A block
has two ways to run. `forward` takes whole sequences, as [batch, length, width]. `step` takes one new token of each
sample, as [batch, width], and finds the earlier ones in a cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class AttentionContext(NamedTuple):
    """Holds what a block may need besides its input. A bias is added to the attention's scores, and may mask some."""

    bias: Tensor | None
    source: Tensor | None = None  # for a decoder's block, the encoder's output
    source_bias: Tensor | None = None


class RmsNorm(nn.Module):
    """T5's norm, which divides by the root mean square. It is written as the operators that ONNX Runtime fuses."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone())
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return x / (x.pow(2).mean(-1, keepdim=True) + self.eps).sqrt() * self.weight


class Residual(nn.Module):
    """Adds a branch's output to its input. The norm comes before the branch if `norm_first`, and else after the sum."""

    def __init__(self, norm: nn.Module, *, norm_first: bool) -> None:
        super().__init__()
        self.norm = norm
        self.norm_first = norm_first

    def _branch_input(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm_first else x

    def _joined(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + branch if self.norm_first else self.norm(x + branch)


class FeedForward(Residual):
    """Computes down(activation(up(x))). With a `gate`, the activation's result is multiplied by gate(x) first."""

    def __init__(
        self,
        up: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        down: nn.Linear,
        norm: nn.Module,
        *,
        norm_first: bool,
        gate: nn.Linear | None = None,
    ) -> None:
        super().__init__(norm, norm_first=norm_first)
        self.up = up
        self.gate = gate
        self.activation = activation
        self.down = down

    def forward(self, x: Tensor, context: AttentionContext | None = None) -> Tensor:
        inputs = self._branch_input(x)
        hidden = self.activation(self.up(inputs))
        if self.gate is not None:
            hidden = hidden * self.gate(inputs)
        return self._joined(x, self.down(hidden))


class Attention(Residual):
    """Multi-head attention. `projections` are the layers for the query, the key, the value and the output.

    It does not scale its scores, so any such factor must be part of the query's weights.
    """

    def __init__(self, projections: list[nn.Linear], head_width: int, norm: nn.Module, *, norm_first: bool) -> None:
        super().__init__(norm, norm_first=norm_first)
        self.query, self.key, self.value, self.out = projections
        self.head_width = head_width

    @property
    def head_count(self) -> int:
        return self.key.out_features // self.head_width

    def _by_head(self, x: Tensor) -> Tensor:
        """Turn [batch, length, heads x width] into [batch, heads, length, width]."""
        return x.view(x.shape[0], x.shape[1], -1, self.head_width).transpose(1, 2)

    def _token_by_head(self, x: Tensor) -> Tensor:
        """Turn one token's [batch, heads x width] into [batch, heads, 1, width], which needs no copy."""
        return x.view(-1, self.head_count, 1, self.head_width)

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys as [batch, heads, width, length], and the values as [batch, heads, length, width]."""
        return self._by_head(self.key(source)).transpose(2, 3), self._by_head(self.value(source))

    @staticmethod
    def _attended(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        scores = queries @ keys
        if bias is not None:
            scores = scores + bias
        return scores.softmax(-1) @ values

    def _over_sequence(self, x: Tensor, inputs: Tensor, source: Tensor, bias: Tensor | None) -> Tensor:
        """Return the block's output for `x`, whose branch takes `inputs` and attends to `source`."""
        queries = self._by_head(self.query(inputs))
        keys, values = self.keys_and_values(source)
        if torch.compiler.is_exporting():
            heads = self._attended(queries, keys, values, bias)
        else:  # torch's own kernel never holds all the scores, and so is faster
            heads = nn.functional.scaled_dot_product_attention(queries, keys.transpose(2, 3), values, bias, scale=1.0)
        return self._joined(x, self.out(heads.transpose(1, 2).reshape(x.shape[0], x.shape[1], -1)))

    def _for_token(self, x: Tensor, inputs: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """Return the block's output for the token `x`, whose branch takes `inputs`."""
        heads = self._attended(self._token_by_head(self.query(inputs)), keys, values, bias)
        return self._joined(x, self.out(heads.reshape(-1, self.out.in_features)))


class SelfAttention(Attention):
    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        inputs = self._branch_input(x)
        return self._over_sequence(x, inputs, inputs, context.bias)

    def step(self, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, and `keys` and `values` with this token's added, as [batch, heads, length, width]."""
        inputs = self._branch_input(x)
        keys = torch.cat([keys, self._token_by_head(self.key(inputs))], 2)
        values = torch.cat([values, self._token_by_head(self.value(inputs))], 2)
        return self._for_token(x, inputs, keys.transpose(2, 3), values, bias), keys, values


class CrossAttention(Attention):
    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        assert context.source is not None
        return self._over_sequence(x, self._branch_input(x), context.source, context.source_bias)

    def step(self, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """Return the output, given what `keys_and_values` has made of the encoder's output."""
        return self._for_token(x, self._branch_input(x), keys, values, bias)
