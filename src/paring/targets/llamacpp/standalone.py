"""How a run's `predict.py` opens its file. It gets a copy of this, so the function has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[str], str]:
    """Return a function from a prompt to the model's answer.

    llama.cpp takes a prompt for a user's message if the file has a chat template.
    """
    import subprocess

    command = ["llama-completion", "-m", str(path), "-n", "32", "--temp", "0", "--single-turn", "--jinja"]
    command += ["--no-display-prompt", "--no-escape"]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True}

    def answer(prompt: str) -> str:
        done = subprocess.run([*command, "-p", prompt], check=True, encoding="utf-8", errors="replace", **options)
        return str(done.stdout).rstrip("\n").removesuffix(" [end of text]")

    return answer
