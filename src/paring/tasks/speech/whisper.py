"""Whisper (Radford et al., 2022), converted into Paring's `EncoderDecoder`, with a window that can be shortened.

Whisper pads every clip with silence to 30 seconds, so its encoder takes as long for a short clip as for a long one. The
model here does that padding itself, by repeating its input's last frame.

Simply leaving the padding out makes Whisper repeat itself endlessly, since it has learned to look at the silence. So
a shortened window holds the whole clip, a second of silence, and an evenly spaced share of the other silent
positions. In the encoder's attention, each of those counts for as many positions as it stands for. Even without
training, keeping a seventh of the padding moves Whisper-tiny's predictions by a KL divergence of only about 0.01.

This module also finds Whisper's rules of decoding. `configuration` is the model's own in transformers, and `generation`
is its `GenerationConfig`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.resolution import Windowed
from paring.system.files import PlainData
from paring.tasks.generation.blocks import AttentionContext
from paring.tasks.generation.conversion import blocks_of, plain_embedding
from paring.tasks.generation.network import BlockStack, EncoderDecoder
from paring.tasks.generation.rules import decoding_rules, own_max_length

_SILENT_FRAMES = 100  # so much silence directly after a clip is kept whole


def _as_linear(conv: Any) -> nn.Linear:
    """Return a conv over three frames as a linear layer, whose input is those frames one after another."""
    linear = nn.Linear(3 * conv.in_channels, conv.out_channels, device="meta")
    linear.weight = nn.Parameter(conv.weight.detach().transpose(1, 2).flatten(1).clone())
    linear.bias = conv.bias
    return linear


def _with_neighbours(frames: Tensor, stride: int) -> Tensor:
    """Join every `stride`-th of [batch, frames, channels] with the frames before and after it, as a conv reads them."""
    between_zeros = F.pad(frames, (0, 0, 1, 1))
    starts = torch.arange(0, frames.shape[1], stride, device=frames.device)
    return torch.cat([between_zeros.index_select(1, starts + offset) for offset in range(3)], 2)


class Stem(nn.Module):
    """Whisper's two convs, which halve the number of frames. As linear layers, they get fast integer kernels."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.first = _as_linear(encoder.conv1)
        self.second = _as_linear(encoder.conv2)

    def forward(self, frames: Tensor) -> Tensor:
        hidden = F.gelu(self.first(_with_neighbours(frames, stride=1)))
        return F.gelu(self.second(_with_neighbours(hidden, stride=2)))


class Whisper(EncoderDecoder, Windowed):
    """Takes log-mel features of [batch, bands, frames]. Unless they fill 30 seconds, the last frame must be silent."""

    def __init__(self, original: Any) -> None:
        def converted(stack: Any) -> BlockStack:
            positions = plain_embedding(stack.embed_positions.weight)
            return BlockStack(blocks_of(stack, norm_first=True), positions=positions, last_norm=stack.layer_norm)

        encoder = original.model.encoder
        decoder = original.model.decoder
        super().__init__(
            converted(encoder), converted(decoder), plain_embedding(decoder.embed_tokens.weight), original.proj_out
        )
        self.even_out_head()
        self.stem = Stem(encoder)
        # Both count frames, of which the stem makes one position for every two. Resizing the model lowers `window`.
        self.window = self.full_window = 2 * original.config.max_source_positions

    def _stem_output(self, features: Tensor, length: int | torch.SymInt) -> Tensor:
        """Return the stem's output for the features, with their last frame repeated up to `length` frames."""
        frames = torch.arange(length, device=features.device).clamp(max=features.shape[2] - 1)
        return self.stem(features.transpose(1, 2).index_select(1, frames))  # type: ignore[no-any-return]

    def _in_short_window(self, features: Tensor) -> Tensor:
        """Return the encoder's output for the clip and a share of the silence after it.

        A place is a position in the full window. The "near" places hold the clip and the silence directly after it, and
        are all kept. Of the "far" places beyond those, the share `window / full_window` is kept. The encoder gets a row
        for each place that is kept.
        """
        all_places = self.full_window // 2
        near_count = torch.sym_min((features.shape[2] + _SILENT_FRAMES) // 2, all_places)
        far_count = (all_places - near_count) * self.window // self.full_window
        rows = torch.arange(near_count + far_count, device=features.device)
        is_far = rows >= near_count
        # The far places are counted back from the window's end, so that they are the same for every clip.
        last_place = all_places - 1
        places = torch.where(is_far, last_place - (rows - near_count) * self.full_window // self.window, rows)
        # The stem gives the same row for all silence, except at the very end, where its convs read zeros.
        # So it runs only on the near places. Its last row serves for the last place, and the one before for the others.
        stem_rows = torch.where(places == last_place, near_count - 1, places.clamp(max=near_count - 2))
        embeddings = self._stem_output(features, 2 * near_count).index_select(1, stem_rows)
        # Adding log(n) to a key's score makes it count n times in the softmax.
        bias = is_far.float() * math.log(self.full_window / self.window)
        return self.encoder(embeddings, AttentionContext(bias[None, None, None]), places[None])  # type: ignore[no-any-return]

    def encoded(self, *inputs: Any) -> tuple[Tensor, None]:
        (features,) = inputs
        if self.window < self.full_window:
            return self._in_short_window(features), None
        return self.encoder(self._stem_output(features, self.full_window), AttentionContext(bias=None)), None

    def forward(self, input_features: Tensor, decoder_input_ids: Tensor) -> Tensor:
        source, bias = self.encoded(input_features)
        return self.teacher_forced_logits(source, bias, decoder_input_ids)


def _prompt(configuration: Any, generation: Any, language: str | None) -> list[int | None]:
    """Return the tokens with which `generate` begins a transcript. None stands for the language that it detects."""
    languages = getattr(generation, "lang_to_id", None)
    task = getattr(generation, "task", None)
    prompt: list[int | None] = [generation.decoder_start_token_id]
    if language is not None:
        knows_language = f"<|{language}|>" in (languages or ()) and getattr(generation, "is_multilingual", True)
        if not knows_language:
            raise ParingError(f"the model has no language {language!r}; task.language takes a code such as en or de")
        prompt += [generation.lang_to_id[f"<|{language}|>"], generation.task_to_id[task or "transcribe"]]
    elif task is not None:
        prompt += [None, generation.task_to_id[task]]
    else:
        # An older model lists its prompt as pairs of a place and a token.
        forced = getattr(generation, "forced_decoder_ids", None) or getattr(configuration, "forced_decoder_ids", None)
        prompt += [token for _, token in forced or ()]
        if languages and len(prompt) == 1:  # nothing follows the start token, so the language is detected
            prompt.append(None)
    no_timestamps = getattr(generation, "no_timestamps_token_id", None)
    if no_timestamps is not None and prompt[-1] != no_timestamps:
        prompt.append(no_timestamps)
    return prompt if languages else [token for token in prompt if token is not None]


def whisper_rules(configuration: Any, generation: Any, language: str | None, new_tokens: int | None) -> PlainData:
    """Return the rules of decoding. `language` is the user's choice, which comes before any that the model states."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    language = language or getattr(generation, "language", None)
    if language is not None:
        language = language.lower().strip("<|>")
        language = TO_LANGUAGE_CODE.get(language, language)  # which turns a name such as "german" into its code
    if language == "en" and not getattr(generation, "is_multilingual", True):
        language = None  # a model for English alone has no token for it
    prompt = _prompt(configuration, generation, language)
    if not (new_tokens or generation.max_new_tokens):
        # Unlike other models, Whisper does not count its prompt towards `max_length`.
        new_tokens = own_max_length(generation) or configuration.max_target_positions
    rules = decoding_rules(generation, prompt, configuration.max_target_positions, new_tokens)
    return {**rules, "languages": sorted((getattr(generation, "lang_to_id", None) or {}).values())}
