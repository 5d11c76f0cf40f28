"""How a run's `predict.py` opens its file. `load` is copied into that script, so it imports what it needs itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[str], str]:
    """Return a function from a prompt to the model's answer. For a chat model, a prompt is a user's message."""
    import transformers

    generate: Any = transformers.pipeline("text-generation", str(path))

    def answer(prompt: str) -> str:
        request = [{"role": "user", "content": prompt}] if generate.tokenizer.chat_template else prompt
        return str(generate(request, max_new_tokens=32, do_sample=False, return_full_text=False)[0]["generated_text"])

    return answer
