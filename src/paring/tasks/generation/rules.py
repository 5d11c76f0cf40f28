"""The rules of a model's greedy decoding, as plain data that its files carry.

They are those that transformers' `generate` follows with `num_beams=1` and `do_sample=False`. An argument `generation`
is the model's `GenerationConfig`. The prompt is the tokens with which every text begins, and a length counts them too.
A None in the prompt stands for the token of the language, which Whisper detects. The `ends` are end-of-text tokens.
"""

from typing import Any

from paring.errors import ParingError
from paring.plugins.values import listed
from paring.system.files import PlainData

_USUAL_NEW_TOKENS = 512
_LIBRARYS_MAX_LENGTH = 20  # older releases of transformers saved this default with each model; it cuts most texts short
# These settings would change a greedy text, but are not followed here. Each has the value at which it does nothing.
_UNFOLLOWED = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "guidance_scale": 1.0,
}


def own_max_length(generation: Any) -> int | None:
    """Return the model's `max_length`, or None if that is only the library's default."""
    return None if generation.max_length == _LIBRARYS_MAX_LENGTH else generation.max_length


def _max_length(generation: Any, asked_tokens: int | None, prompt_length: int) -> int:
    """Return the length at which a text stops: the user's, or else the model's, or else a generous one."""
    if new_tokens := asked_tokens or generation.max_new_tokens:
        return prompt_length + new_tokens
    return own_max_length(generation) or prompt_length + _USUAL_NEW_TOKENS


def decoding_rules(
    generation: Any, prompt: list[int | None], positions: int | None, asked_tokens: int | None
) -> PlainData:
    """Return the model's rules, for texts that begin with `prompt`.

    `positions` is the most tokens that the decoder takes, if it has a limit. `asked_tokens` is `task.max_new_tokens`.
    """
    for name, idle_value in _UNFOLLOWED.items():
        if getattr(generation, name, None) not in (None, idle_value):
            raise ParingError(f"the model's generation config sets {name}, which Paring's decoding does not follow")
    ends = listed(generation.eos_token_id)
    if not ends or prompt[0] is None:
        raise ParingError("the model's generation config must have an eos_token_id and a decoder_start_token_id")
    max_length = _max_length(generation, asked_tokens, len(prompt))
    min_length = len(prompt) + generation.min_new_tokens if generation.min_new_tokens else generation.min_length
    forced_ends = listed(generation.forced_eos_token_id) or []
    if generation.forced_bos_token_id is not None and len(prompt) == 1:
        prompt = [*prompt, generation.forced_bos_token_id]
    # As in transformers, an end token by itself cannot be forbidden.
    forbidden = [tokens for tokens in generation.bad_words_ids or () if len(tokens) > 1 or tokens[0] not in ends]
    return {
        "prompt": prompt,
        "ends": ends,
        "min_length": min_length or 0,
        "max_length": min(max_length, positions or max_length),
        "forced_end": min(forced_ends, default=None),  # the last token of a text that reaches `max_length`
        "suppressed": list(generation.suppress_tokens or ()),  # tokens that are never chosen
        "suppressed_at_first": list(generation.begin_suppress_tokens or ()),  # barred right after the prompt
        "forbidden": forbidden,  # sequences of tokens that must not occur
        "no_repeat_ngram_size": generation.no_repeat_ngram_size or 0,
        "repetition_penalty": generation.repetition_penalty or 1.0,
    }
