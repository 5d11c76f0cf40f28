"""Text that a language model writes: answers to show, and calibration text where there is none."""

from typing import Any

import torch
from torch import Tensor

from paring.system.progress import Progress, counted
from paring.system.seeding import generator_for

_QUESTIONS = (
    "What is the capital of Australia?",
    "Write a Python function that reverses a string.",
    "Why does ice float on water?",
)
_OPENINGS = ("The capital of Australia is", "def reverse(text):", "Ice floats on water because")
_ANSWER_TOKENS = 24
_WINDOWS_AT_ONCE = 32
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "use_cache": True,
}


@torch.no_grad()
def greedy_answers(model: Any, tokenizer: Any, most_tokens: int | None) -> dict[str, str]:
    """Return the model's likeliest words after a few prompts. These are Paring's own, so they show no user's text."""
    if tokenizer is None:
        return {}
    chats = bool(tokenizer.chat_template)
    answers = {}
    for prompt in _QUESTIONS if chats else _OPENINGS:
        text = prompt
        if chats:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        given = tokenizer(text, add_special_tokens=not chats, return_tensors="pt")["input_ids"].to(model.device)
        room = min(_ANSWER_TOKENS, most_tokens - given.shape[1]) if most_tokens else _ANSWER_TOKENS
        if given.numel() and room > 0:
            output = model.eval().generate(given, attention_mask=torch.ones_like(given), max_new_tokens=room, **GREEDY)
            answers[prompt] = tokenizer.decode(output[0, given.shape[1] :], skip_special_tokens=True)
    return answers


@torch.no_grad()
def sampled_windows(model: Any, start: int, count: int, length: int, progress: Progress) -> Tensor:
    """Return [count, length] tokens that the model draws from its own predictions, each window after `start`."""
    found = []
    draws = generator_for("own text")
    for part in torch.arange(count).split(_WINDOWS_AT_ONCE):
        tokens = [torch.full((len(part), 1), start)]
        cache = None
        for _ in counted(range(length - 1), f"Writing text, from window {int(part[0]) + 1}", progress):
            output = model(tokens[-1].to(model.device), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            chances = output.logits[:, -1].float().softmax(1).cpu()
            drawn = torch.searchsorted(chances.cumsum(1), torch.rand(len(part), 1, generator=draws))
            tokens.append(drawn.clamp_max(chances.shape[1] - 1))
        found.append(torch.cat(tokens, 1))
    return torch.cat(found)
