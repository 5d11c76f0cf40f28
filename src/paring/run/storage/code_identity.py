"""A digest of each module of the user's that a config names or that those import. None of them is run."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from paring.config.code_keys import code_keys

_LIBRARIES = {
    "paring",
    "torch",
    "torchvision",
    "torchmetrics",
    "lightning",
    "pytorch_lightning",
    "timm",
    "transformers",
}


def _files_of(name: str, added: list[str]) -> Iterator[tuple[str, Path]]:
    """The files that importing `name` runs: those of its packages, then its own."""
    top, *parts = name.split(".")
    try:
        spec = (
            None
            if top in _LIBRARIES or top in sys.stdlib_module_names
            else importlib.util.find_spec(top) or PathFinder.find_spec(top, added)
        )
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    if spec.origin is not None and spec.origin.endswith(".py"):
        yield top, Path(spec.origin)
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    for part in parts:
        top, folders = f"{top}.{part}", [folder / part for folder in folders]
        files = (path for folder in folders for path in (folder / "__init__.py", folder.with_name(f"{part}.py")))
        if (path := next(filter(Path.is_file, files), None)) is not None:
            yield top, path


@lru_cache(4096)
def _read(source: bytes, package: str) -> tuple[str, list[str], list[str]]:
    """The digest, which comments and layout do not change; the imported names; what it may add to `sys.path`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say so
        return hashlib.sha256(source).hexdigest()[:16], [], []
    names, folders = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, (above, node.module, alias.name))) for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and b"sys.path" in source:
            folders += [node.value] * (len(node.value) < 200 and node.value.isprintable())
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [
                arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)
            ]
    return hashlib.sha256(ast.unparse(tree).encode(errors="backslashreplace")).hexdigest()[:16], names, folders


def code_of(values: Mapping[str, Any]) -> dict[str, str]:
    """{module's file: digest}. Of the installed packages, only one that a `_target_` names is followed."""
    pending = [target.replace(":", ".") for names in code_keys(values).values() for target in names]
    named, seen, digests = {name.partition(".")[0] for name in pending}, set[str](), {}
    added: list[str] = []
    while pending:
        if (wanted := pending.pop()) in seen or not wanted.partition(".")[0]:
            continue
        seen.add(wanted)
        for name, path in _files_of(wanted, added):
            installed = {"site-packages", "dist-packages"}.intersection(path.parts)
            key = name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")
            if key not in digests and (not installed or name.partition(".")[0] in named):
                package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                digests[key], imported, folders = _read(path.read_bytes(), package)
                bases = (Path.cwd(), path.parent, path.parent.parent)
                added += [
                    str(base / folder)
                    for folder in folders + [""] * bool(folders)
                    for base in bases
                    if (base / folder).is_dir()
                ]
                pending += imported
    return dict(sorted(digests.items()))
