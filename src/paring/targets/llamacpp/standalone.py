"""How a run's `predict.py` opens its file. `load` is copied into that script, so it has its own imports."""

from collections.abc import Callable
from pathlib import Path


def load(path: Path) -> Callable[[str], str]:
    """Return a function from a prompt to the model's answer.

    If the file has a chat template, llama.cpp treats the prompt as a user's message. Otherwise it continues the text.
    The answer has at most 32 tokens, each of which is the likeliest one.
    """
    import subprocess

    # "--jinja" applies the file's own chat template, and "--no-escape" leaves the prompt's backslashes as they are.
    command = ["llama-completion", "-m", str(path), "-n", "32", "--temp", "0", "--single-turn", "--jinja"]
    command += ["--no-display-prompt", "--no-escape"]

    def answer(prompt: str) -> str:
        done = subprocess.run(
            [*command, "-p", prompt],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            encoding="utf-8",
            errors="replace",
        )
        return done.stdout.rstrip("\n").removesuffix(" [end of text]")

    return answer
