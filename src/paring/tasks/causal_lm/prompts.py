"""Letting an exported language model continue a prompt."""

from typing import Any

import torch

from paring.errors import ParingError
from paring.models.generation import GREEDY
from paring.models.hugging_face import positions_in
from paring.system.files import PlainData


def _tokens_of(prompt: str, tokenizer: Any) -> Any:
    """Return the prompt's tokens, as [1, length]. For a chat model, the prompt is a user's message."""
    encoded = tokenizer(prompt, return_tensors="pt", return_special_tokens_mask=True, verbose=False)
    text_places = (encoded["special_tokens_mask"][0] == 0).nonzero()  # where the tokens are not special ones
    if not len(text_places):
        raise ParingError("the prompt is empty")
    if not tokenizer.chat_template:
        return encoded["input_ids"][:, : int(text_places[-1]) + 1]  # without any end-of-text token
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]


@torch.no_grad()
def continue_prompt(model: Any, tokenizer: Any, prompt: str, tokens: int) -> PlainData:
    """Continue the prompt by up to `tokens` tokens, taking the likeliest at each step.

    In the result, `label` is the new text, and `probability` is the product of the new tokens' probabilities.
    """
    prompt_ids = _tokens_of(prompt, tokenizer)
    length = prompt_ids.shape[1]
    positions = positions_in(model.config)  # the most tokens that the model takes, if it has such a limit
    room = positions - length if positions else tokens
    if room < 1:
        raise ParingError(f"the prompt has {length:,} tokens, which leaves the model no position to go on in")
    output = model.generate(
        prompt_ids,
        attention_mask=torch.ones_like(prompt_ids),
        max_new_tokens=min(tokens, room),
        return_dict_in_generate=True,
        output_logits=True,
        **GREEDY,
    )
    # The logits are [new tokens, vocabulary]. From each row, pick the log probability of the token that was chosen.
    all_log_probs = torch.cat(output.logits).float().log_softmax(1)
    chosen_log_probs = all_log_probs.gather(1, output.sequences[0, length:, None])
    prompt_text = tokenizer.decode(prompt_ids[0], skip_special_tokens=True)
    whole_text = tokenizer.decode(output.sequences[0], skip_special_tokens=True)
    return {
        "input": prompt,
        "label": whole_text[len(prompt_text) :],
        "probability": float(chosen_log_probs.double().sum().exp()),
    }
