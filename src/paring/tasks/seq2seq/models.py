"""T5, BART and Marian, converted into Paring's `EncoderDecoder`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paring.tasks.generation.blocks import Attention, CrossAttention, FeedForward, RmsNorm, SelfAttention, Surroundings
from paring.tasks.generation.conversion import blocks_of, plain_table
from paring.tasks.generation.network import EncoderDecoder, Half, RelativeBias, bias_of_mask


class TextToText(EncoderDecoder):
    """Embeds its source with `source_tokens`, which in most models is the decoder's own table."""

    def __init__(self, source_weight: Tensor, *halves_and_tables: Any, **options: Any) -> None:
        super().__init__(*halves_and_tables, **options)
        self.source_tokens = self.tokens if source_weight is self.tokens.weight else plain_table(source_weight)
        if self.source_tokens is self.tokens:  # otherwise one `token_scale` could not suit both tables
            self.even_out_head()

    def encoded(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        embeddings, attention_mask = inputs
        bias = bias_of_mask(attention_mask[:, None, None, :])  # the same for each head and each query
        return self.encoder(embeddings, Surroundings(bias)), bias

    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor) -> Tensor:
        source, bias = self.encoded(self.embedded(self.source_tokens, input_ids), attention_mask)
        return self.forced(source, bias, decoder_input_ids)


def _rms_norm(original: Any, gain: float = 1.0) -> RmsNorm:
    return RmsNorm(original.weight * gain, original.variance_epsilon)


def _t5_attention(kind: type[Attention], original: Any, norm: Any) -> Attention:
    projections = [original.q, original.k, original.v, original.o]  # T5 does not scale its scores
    return kind(projections, original.key_value_proj_dim, _rms_norm(norm), norm_first=True)


def _t5_blocks(stack: Any) -> Iterator[nn.Module]:
    for block in stack.block:
        own, *crossing, last = block.layer
        yield _t5_attention(SelfAttention, own.SelfAttention, own.layer_norm)
        for cross in crossing:  # only a decoder has one
            yield _t5_attention(CrossAttention, cross.EncDecAttention, cross.layer_norm)
        dense = last.DenseReluDense
        up, gate = (dense.wi, None) if hasattr(dense, "wi") else (dense.wi_0, dense.wi_1)
        yield FeedForward(up, dense.act, dense.wo, _rms_norm(last.layer_norm), norm_first=True, gate=gate)


def _t5_half(stack: Any, output_gain: float = 1.0) -> Half:
    first = stack.block[0].layer[0].SelfAttention  # it holds the bias that all the blocks use
    reach = first.relative_attention_max_distance
    buckets = first._relative_position_bucket(
        torch.arange(-reach, reach + 1),
        bidirectional=not first.is_decoder,
        num_buckets=first.relative_attention_num_buckets,
        max_distance=reach,
    )
    bias = RelativeBias(first.relative_attention_bias.weight, buckets)
    return Half(_t5_blocks(stack), relative_bias=bias, last_norm=_rms_norm(stack.final_layer_norm, output_gain))


def _from_t5(original: Any) -> TextToText:
    config = original.config
    scales_output = getattr(config, "scale_decoder_outputs", False)
    return TextToText(
        original.encoder.embed_tokens.weight,
        _t5_half(original.encoder),
        _t5_half(original.decoder, output_gain=config.d_model**-0.5 if scales_output else 1.0),
        plain_table(original.decoder.embed_tokens.weight),
        original.lm_head,
    )


def _bart_half(half: Any) -> Half:
    table = half.embed_positions
    return Half(
        blocks_of(half, norm_first=False),
        positions=plain_table(table.weight[getattr(table, "offset", 0) :]),  # BART leaves its first two rows unused
        first_norm=getattr(half, "layernorm_embedding", None),  # which Marian lacks
    )


def _from_bart(original: Any) -> TextToText:
    config = original.config
    encoder = original.model.encoder
    decoder = original.model.decoder
    bias = original.final_logits_bias[0].detach().clone()
    return TextToText(
        encoder.embed_tokens.weight,
        _bart_half(encoder),
        _bart_half(decoder),
        plain_table(decoder.embed_tokens.weight),
        original.lm_head,
        token_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        logits_bias=bias,
    )


CONVERSIONS = {"t5": _from_t5, "mt5": _from_t5, "bart": _from_bart, "marian": _from_bart}
"""For each `model_type`, the function that converts a model of transformers."""
