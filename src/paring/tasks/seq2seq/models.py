"""T5, BART and Marian, converted into Paring's `EncoderDecoder`.

An `original` is a model or a layer as transformers has it, and a `stack` is its encoder or its decoder.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paring.tasks.generation.blocks import (
    Attention,
    AttentionContext,
    CrossAttention,
    FeedForward,
    RmsNorm,
    SelfAttention,
)
from paring.tasks.generation.conversion import blocks_of, plain_embedding
from paring.tasks.generation.network import BlockStack, EncoderDecoder, RelativeBias, bias_of_mask


class TextToText(EncoderDecoder):
    """Embeds its source with `source_tokens`, which in most models is the decoder's own table."""

    def __init__(
        self,
        source_weight: Tensor,
        encoder: BlockStack,
        decoder: BlockStack,
        tokens: nn.Embedding,
        head: nn.Linear,
        *,
        token_scale: float = 1.0,
        logits_bias: Tensor | None = None,
    ) -> None:
        super().__init__(encoder, decoder, tokens, head, token_scale=token_scale, logits_bias=logits_bias)
        self.source_tokens = self.tokens if source_weight is self.tokens.weight else plain_embedding(source_weight)
        if self.source_tokens is self.tokens:  # otherwise one `token_scale` could not suit both tables
            self.even_out_head()

    def encoded(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        embeddings, attention_mask = inputs
        bias = bias_of_mask(attention_mask[:, None, None, :])  # the same for each head and each query
        return self.encoder(embeddings, AttentionContext(bias)), bias

    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor) -> Tensor:
        source, bias = self.encoded(self.embedded(self.source_tokens, input_ids), attention_mask)
        return self.teacher_forced_logits(source, bias, decoder_input_ids)


def _rms_norm(original: Any, gain: float = 1.0) -> RmsNorm:
    return RmsNorm(original.weight * gain, original.variance_epsilon)


def _t5_attention(kind: type[Attention], original: Any, norm: Any) -> Attention:
    projections = [original.q, original.k, original.v, original.o]  # T5 does not scale its scores
    return kind(projections, original.key_value_proj_dim, _rms_norm(norm), norm_first=True)


def _t5_blocks(stack: Any) -> Iterator[nn.Module]:
    for block in stack.block:
        first = block.layer[0]
        yield _t5_attention(SelfAttention, first.SelfAttention, first.layer_norm)
        has_cross_attention = len(block.layer) == 3  # as in a decoder
        if has_cross_attention:
            cross = block.layer[1]
            yield _t5_attention(CrossAttention, cross.EncDecAttention, cross.layer_norm)
        last = block.layer[-1]
        mlp = last.DenseReluDense
        up, gate = (mlp.wi, None) if hasattr(mlp, "wi") else (mlp.wi_0, mlp.wi_1)
        yield FeedForward(up, mlp.act, mlp.wo, _rms_norm(last.layer_norm), norm_first=True, gate=gate)


def _t5_stack(stack: Any, output_gain: float = 1.0) -> BlockStack:
    first = stack.block[0].layer[0].SelfAttention  # it holds the bias that all the blocks use
    reach = first.relative_attention_max_distance
    buckets = first._relative_position_bucket(
        torch.arange(-reach, reach + 1),
        bidirectional=not first.is_decoder,
        num_buckets=first.relative_attention_num_buckets,
        max_distance=reach,
    )
    bias = RelativeBias(first.relative_attention_bias.weight, buckets)
    return BlockStack(_t5_blocks(stack), relative_bias=bias, last_norm=_rms_norm(stack.final_layer_norm, output_gain))


def _from_t5(original: Any) -> TextToText:
    config = original.config
    scales_output = getattr(config, "scale_decoder_outputs", False)
    return TextToText(
        original.encoder.embed_tokens.weight,
        _t5_stack(original.encoder),
        _t5_stack(original.decoder, output_gain=config.d_model**-0.5 if scales_output else 1.0),
        plain_embedding(original.decoder.embed_tokens.weight),
        original.lm_head,
    )


def _bart_stack(stack: Any) -> BlockStack:
    table = stack.embed_positions
    unused_rows = getattr(table, "offset", 0)  # BART leaves its first two rows unused
    return BlockStack(
        blocks_of(stack, norm_first=False),
        positions=plain_embedding(table.weight[unused_rows:]),
        first_norm=getattr(stack, "layernorm_embedding", None),  # which Marian lacks
    )


def _from_bart(original: Any) -> TextToText:
    config = original.config
    encoder = original.model.encoder
    decoder = original.model.decoder
    bias = original.final_logits_bias[0].detach().clone()
    return TextToText(
        encoder.embed_tokens.weight,
        _bart_stack(encoder),
        _bart_stack(decoder),
        plain_embedding(decoder.embed_tokens.weight),
        original.lm_head,
        token_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        logits_bias=bias,
    )


CONVERSIONS = {"t5": _from_t5, "mt5": _from_t5, "bart": _from_bart, "marian": _from_bart}
"""For each `model_type`, the function that converts a model of transformers."""
