"""How a run's `predict.py` opens its file. `load` is copied into that script, so it has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[str], str]:
    """Return a function from a prompt to the model's answer.

    If the file has a chat template, llama.cpp treats the prompt as a user's message. Otherwise it continues the text.
    The answer has at most 32 tokens, each of which is the likeliest one.
    """
    import subprocess

    command = ["llama-completion", "-m", str(path), "-n", "32", "--temp", "0", "--single-turn", "--jinja"]
    command += ["--no-display-prompt", "--no-escape"]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True}

    def answer(prompt: str) -> str:
        done = subprocess.run([*command, "-p", prompt], check=True, encoding="utf-8", errors="replace", **options)
        return str(done.stdout).rstrip("\n").removesuffix(" [end of text]")

    return answer
