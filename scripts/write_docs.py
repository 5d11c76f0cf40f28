"""Write the parts of the docs that follow from the source: docs/api.md, and the options on each method's card."""

import inspect
import json
import re
import sys
from pathlib import Path

import paring
from paring.config.defaults import defaults_of
from paring.plugins.method import Method
from paring.plugins.registry import METHODS
from paring.system.user_code import import_callable

DOCS = Path(__file__).parents[1] / "docs"
TOPICS = {
    "One call": ("api",),
    "Pruning": ("pruners", "masks", "second_order", "channel_order", "nm", "unstructured"),
    "Batch norms and quantization": ("folds", "grids", "ranges", "rounding"),
    "Analysis": ("accounts", "scanner", "probes", "curves"),
    "Files": ("onnx_file", "packed_file", "safetensors_file", "checkpoints", "stored"),
    "Weights": ("sync",),
    "Lightning": ("base", "order", "selection", "reseeding"),
    "Extending": (
        "registry",
        "options",
        "method",
        "task",
        "scorer",
        "target",
        "backend",
        "graphs",
        "runner",
        "programs",
        "recipe",
    ),
    "Inputs and errors": ("trees", "errors"),
}


def _call(name: str, offered: object) -> str:
    """The signature without its types, in lines of at most 116 letters."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(offered).parameters.values() if p.name != "self"
    ]
    words = re.sub(r"<[^>]*>+( at \w+>)?", "...", str(inspect.Signature(parameters))).split(", ")
    lines = [name + words[0]]
    for word in words[1:]:
        lines[-1:] = [f"{lines[-1]}, {word}"] if len(lines[-1] + word) < 114 else [f"{lines[-1]},", f"    {word}"]
    return "```python\n" + "\n".join(lines) + "\n```\n"


def _prose(offered: object) -> str:
    """A paragraph whose lines are laid out in columns stays as it is."""
    paragraphs = inspect.cleandoc(offered.__doc__ or "").split("\n\n")
    return "\n\n".join(f"```text\n{text}\n```" if "   " in text else text for text in paragraphs) + "\n"


def entry(name: str, offered: object, level: int = 3) -> str:
    plain = inspect.isclass(offered) and (issubclass(offered, BaseException | int) or "Compressed" in name)
    parts = [f"{'#' * level} `{name}`\n", *([] if plain else [_call(name, offered)]), _prose(offered)]
    for method, function in vars(offered).items() if inspect.isclass(offered) else ():
        if inspect.isfunction(function) and function.__doc__ and not method.startswith(("_", "on_")):
            parts += [_call(f"{name}.{method}", function), _prose(function)]
    return "\n".join(parts)


def reference() -> str:
    parts = [
        "# API reference\n\n`make docs` writes this from docstrings. Callbacks are with [their methods](methods.md).\n"
    ]
    homes = {name: getattr(paring, name).__module__ for name in paring.__all__}
    for topic, modules in TOPICS.items():
        names = [n for module in modules for n in list(homes) if homes[n].rpartition(".")[2] == module]
        parts += [f"## {topic}\n", *(entry(name, getattr(paring, name)) for name in names)]
        homes = {name: home for name, home in homes.items() if name not in names}
    if left := [name for name, home in homes.items() if not home.startswith("paring.methods.")]:
        raise SystemExit(f"no topic has {left}")
    return "\n".join(parts)


def options_of(methods: list[Method]) -> str:
    """For the methods of one folder, which share their options."""
    first, parts = methods[0], []
    library, config = first.options.defaults(), defaults_of(f"{first.group}/{first.kind}")
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in first.options.keys().items():
        default = f"`{json.dumps(config[key])}`".replace('"', "")
        if library[key] != config[key]:
            default += f"; `{library[key]}` in Python".replace('"', "")
        if key in first.options.goals[:1]:
            default = f"`{first.options.usual_goal}`, if no other goal is given"
        rows.append(f"| `{key}` | {default} | {field.metadata.get('doc', '')} |")
    parts += ["## Options\n", "\n".join(rows) + "\n"] * bool(library)
    paths = dict.fromkeys(path for method in methods for path in (method.callback, *method.exports))
    entries = [entry(path.rpartition(".")[2], import_callable(path, "")) for path in paths]
    return "\n".join([*parts, "## In Python\n", *entries])


def pages() -> dict[Path, str]:
    folders: dict[str, list[Method]] = {}
    for method in (method for group in METHODS.values() for method in group.values()):
        if method.options.__module__.startswith("paring.methods."):
            folders.setdefault(method.options.__module__.split(".")[2], []).append(method)
    written = {DOCS / "api.md": reference()}
    for folder, methods in folders.items():
        card = DOCS / "methods" / f"{folder}.md"
        own = card.read_text(encoding="utf-8").partition("<!-- made by")[0].rstrip()
        written[card] = f"{own}\n\n<!-- made by `make docs` from here on -->\n{options_of(methods)}"
    return written


if __name__ == "__main__":
    outdated = {path: text for path, text in pages().items() if not path.exists() or path.read_text("utf-8") != text}
    if "--check" in sys.argv and outdated:
        raise SystemExit(f"run `make docs` for: {', '.join(path.name for path in outdated)}")
    for path, text in outdated.items():
        path.write_text(text, encoding="utf-8")
