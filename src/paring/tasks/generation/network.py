"""One transformer with an encoder and a decoder, into which Whisper, T5, BART and Marian are converted.

Its `forward` is teacher forcing: it takes a source, such as audio or a sentence, and a whole text, and gives the logits
of each next token. Calibration, pruning and training see only that. `graphs.py` makes the two functions that generate
text from the same layers.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paring.tasks.generation.blocks import AttentionContext

_MASKED = -1e9  # added to a score that must get no attention; it is finite, so that no softmax gives NaN
# A gain is a norm's weight for one channel. `even_out_head` moves each gain, raised to this power, into the head. Near
# this power, rounding the head's weight and its input does the least harm in all, in both T5-small and Whisper-tiny.
_MOVED_POWER = 1 / 3
_LEAST_GAIN = 0.1  # as a share of the median; a smaller factor would cost the embedding its precision in that channel


def bias_of_mask(is_visible: Tensor) -> Tensor:
    """Return 0 where a key is visible, and a large negative number elsewhere."""
    return (1.0 - is_visible.float()) * _MASKED


class RelativeBias(nn.Module):
    """T5's learned bias for each head, by a key's offset from its query.

    `buckets` has the row of `table` for each offset from -reach to reach. Larger offsets count as `reach`.
    """

    buckets: Tensor

    def __init__(self, table: Tensor, buckets: Tensor) -> None:
        super().__init__()
        self.table = nn.Parameter(table.detach().clone())  # an `Embedding` would be rounded, which harms it too much
        self.register_buffer("buckets", buckets)
        self.reach = len(buckets) // 2

    def forward(self, offsets: Tensor) -> Tensor:
        """Turn offsets of [batch, queries, keys] into a bias of [batch, heads, queries, keys]."""
        rows = self.buckets[offsets.clamp(-self.reach, self.reach) + self.reach]
        return nn.functional.embedding(rows, self.table).permute(0, 3, 1, 2)


class BlockStack(nn.Module):
    """The encoder or the decoder, from the embeddings of its input to its last hidden states.

    A token's place is its index in the sequence. The blocks learn of it from a table of position embeddings,
    `positions`, or else from a `relative_bias`.
    """

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        *,
        positions: nn.Embedding | None = None,
        relative_bias: RelativeBias | None = None,
        first_norm: nn.Module | None = None,
        last_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.positions = positions
        self.relative_bias = relative_bias
        self.first_norm = first_norm or nn.Identity()
        self.blocks = nn.ModuleList(blocks)
        self.last_norm = last_norm or nn.Identity()

    def with_positions(self, embeddings: Tensor, places: Tensor) -> Tensor:
        """Return the first block's input, for embeddings at these places in their sequence."""
        if self.positions is not None:
            embeddings = embeddings + self.positions(places)
        return self.first_norm(embeddings)  # type: ignore[no-any-return]

    def forward(self, embeddings: Tensor, context: AttentionContext, places: Tensor | None = None) -> Tensor:
        """Return the last hidden states. `places` is [1, length], and by default counts up from 0."""
        if places is None:
            places = torch.arange(embeddings.shape[1], device=embeddings.device)[None]
        x = self.with_positions(embeddings, places)
        if self.relative_bias is not None:
            bias = self.relative_bias(places[:, None, :] - places[:, :, None])
            context = context._replace(bias=bias + context.bias)
        for block in self.blocks:
            x = block(x, context)
        return self.last_norm(x)  # type: ignore[no-any-return]


class EncoderDecoder(nn.Module):
    """The parts that models of speech and of text share. A subclass turns its source into the `encoder`'s input.

    `tokens` embeds the decoder's input, which is then multiplied by `token_scale`. `head` gives the logits, and may
    share its weight with `tokens`.
    """

    token_scale: Tensor  # it has a value for each channel
    logits_bias: Tensor | None

    def __init__(
        self,
        encoder: BlockStack,
        decoder: BlockStack,
        tokens: nn.Embedding,
        head: nn.Linear,
        *,
        token_scale: float = 1.0,
        logits_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.tokens = tokens
        self.decoder = decoder
        self.head = head
        self.register_buffer("token_scale", torch.full_like(tokens.weight[0], token_scale).detach())
        self.register_buffer("logits_bias", logits_bias)

    @torch.no_grad()
    def even_out_head(self) -> None:
        """Move a part of the last norm's gains into the head's weight, which changes no result.

        A few of those gains are up to a hundred times the others. They magnify the rounding errors of the head, and
        make its input's grid coarse. In T5-small that would be nine tenths of all the damage that 8 bits do.
        Calibration cannot smooth the head as it does other layers, because an embedding usually shares its weight.
        """
        norm: Any = self.decoder.last_norm
        if not hasattr(norm, "weight"):  # the decoder does not end in a norm
            return
        gains = norm.weight.abs()
        factors = (gains / gains.median()).nan_to_num(nan=1, posinf=1).clamp_min(_LEAST_GAIN) ** _MOVED_POWER
        for parameter in norm.parameters():
            parameter /= factors
        self.head.weight.mul_(factors)
        if self.tokens.weight is self.head.weight:  # the embedding has been scaled too, which must be undone
            self.token_scale /= factors

    def embedded(self, table: nn.Module, token_ids: Tensor) -> Tensor:
        return table(token_ids) * self.token_scale  # type: ignore[no-any-return]

    def logits_of(self, states: Tensor) -> Tensor:
        logits: Tensor = self.head(states)
        return logits if self.logits_bias is None else logits + self.logits_bias

    def encoded(self, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        """Return the encoder's output for the inputs of its graph, and the bias that hides its padding, if any."""
        raise NotImplementedError

    def teacher_forced_logits(self, source: Tensor, source_bias: Tensor | None, decoder_input_ids: Tensor) -> Tensor:
        """Return the logits after each of these tokens, given what `encoded` has returned."""
        length = decoder_input_ids.shape[1]
        causal_bias = bias_of_mask(torch.ones(length, length, device=source.device).tril())
        embeddings = self.embedded(self.tokens, decoder_input_ids)
        return self.logits_of(self.decoder(embeddings, AttentionContext(causal_bias, source, source_bias)))


def linear_layers(model: nn.Module) -> list[str]:
    """Return the names of the model's linear layers."""
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
