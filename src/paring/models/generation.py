"""Text that a language model writes: answers to show, and calibration text for a run that has none."""

from typing import Any

import torch
from torch import Tensor

from paring.system.files import PlainData
from paring.system.progress import Progress, counted
from paring.system.seeding import generator_for

# A chat model is asked the questions, and any other model continues the openings.
_QUESTIONS = (
    "What is the capital of Australia?",
    "Write a Python function that reverses a string.",
    "Why does ice float on water?",
)
_OPENINGS = ("The capital of Australia is", "def reverse(text):", "Ice floats on water because")
_ANSWER_TOKENS = 24  # the most tokens in an answer
_WINDOWS_AT_ONCE = 32  # the batch size for sampling; a window is one stretch of calibration text
# With these keywords, `generate` takes the likeliest token at each step, whatever the model's own settings say.
GREEDY: PlainData = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "use_cache": True,
}


@torch.no_grad()
def greedy_answers(model: Any, tokenizer: Any, most_tokens: int | None) -> dict[str, str]:
    """Return the model's likeliest continuation of a few prompts, by prompt.

    The prompts are Paring's own, so the answers show none of the user's text. `most_tokens` limits the length of a
    prompt and its answer together.
    """
    if tokenizer is None:
        return {}
    is_chat_model = bool(tokenizer.chat_template)
    answers = {}
    for prompt in _QUESTIONS if is_chat_model else _OPENINGS:
        text = prompt
        if is_chat_model:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        # A chat template has already added the special tokens.
        encoded = tokenizer(text, add_special_tokens=not is_chat_model, return_tensors="pt")
        prompt_ids = encoded["input_ids"].to(model.device)
        tokens_left = min(_ANSWER_TOKENS, most_tokens - prompt_ids.shape[1]) if most_tokens else _ANSWER_TOKENS
        if prompt_ids.numel() and tokens_left > 0:
            output = model.eval().generate(
                prompt_ids, attention_mask=torch.ones_like(prompt_ids), max_new_tokens=tokens_left, **GREEDY
            )
            answers[prompt] = tokenizer.decode(output[0, prompt_ids.shape[1] :], skip_special_tokens=True)
    return answers


@torch.no_grad()
def sampled_windows(model: Any, start: int, count: int, length: int, progress: Progress) -> Tensor:
    """Return `count` windows of `length` tokens that the model samples from its own predictions.

    Each window begins with the token `start`.
    """
    windows = []
    generator = generator_for("own text")  # a random generator that is seeded from this label
    for window_numbers in torch.arange(count).split(_WINDOWS_AT_ONCE):
        tokens = [torch.full((len(window_numbers), 1), start)]
        cache = None
        for _ in counted(range(length - 1), f"Writing text, from window {int(window_numbers[0]) + 1}", progress):
            output = model(tokens[-1].to(model.device), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            probabilities = output.logits[:, -1].float().softmax(1).cpu()
            # Sample each next token by finding a uniform random number in the cumulative probabilities.
            drawn = torch.searchsorted(probabilities.cumsum(1), torch.rand(len(window_numbers), 1, generator=generator))
            tokens.append(drawn.clamp_max(probabilities.shape[1] - 1))  # the probabilities may add up to just under 1
        windows.append(torch.cat(tokens, 1))
    return torch.cat(windows)
