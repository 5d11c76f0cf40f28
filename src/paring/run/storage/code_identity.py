"""A digest of each module of the user's that a config names or that those import. None of them is run."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from paring.config.code_keys import code_keys
from paring.system.digests import Digests
from paring.system.files import PlainData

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
_LONGEST_FOLDER = 200  # characters, from which a string is not taken for a folder's name


def _files_of(name: str, added: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield each module that importing `name` runs, with its file: its packages, then itself.

    `added` are folders that the user's code may put on `sys.path`.
    """
    module, *parts = name.split(".")
    if module in _LIBRARIES or module in sys.stdlib_module_names:
        return
    try:
        spec = importlib.util.find_spec(module) or PathFinder.find_spec(module, added)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    if spec.origin and spec.origin.endswith(".py"):
        yield module, Path(spec.origin)
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    for part in parts:
        module += f".{part}"
        folders = [folder / part for folder in folders]
        files = (path for folder in folders for path in (folder / "__init__.py", folder.with_name(f"{part}.py")))
        if path := next(filter(Path.is_file, files), None):
            yield module, path


@lru_cache(4096)
def _read(source: bytes, package: str) -> tuple[str, list[str], list[str]]:
    """Return a module's digest, the names that it imports, and the folders that it may add to `sys.path`.

    Comments and layout do not change the digest.
    """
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
            if len(node.value) < _LONGEST_FOLDER and node.value.isprintable():
                folders.append(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [
                arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)
            ]
    return hashlib.sha256(ast.unparse(tree).encode(errors="backslashreplace")).hexdigest()[:16], names, folders


def code_of(values: PlainData) -> Digests:
    """Map the file of each module that `values` lead to, to its digest.

    Of the installed packages, only one that a `_target_` names is followed.
    """
    pending = [target.replace(":", ".") for names in code_keys(values).values() for target in names]
    named = {name.partition(".")[0] for name in pending}
    seen = set()
    digests = {}
    added: list[str] = []
    while pending:
        wanted = pending.pop()
        if wanted in seen or not wanted.partition(".")[0]:
            continue
        seen.add(wanted)
        for name, path in _files_of(wanted, added):
            is_package = path.name == "__init__.py"
            is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
            key = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            if key in digests or (is_installed and name.partition(".")[0] not in named):
                continue
            package = name if is_package else name.rpartition(".")[0]
            digests[key], imported, folders = _read(path.read_bytes(), package)
            pending += imported
            if folders:  # each may be relative to one of these bases, and the bases may be added themselves
                bases = (Path.cwd(), path.parent, path.parent.parent)
                candidates = (base / folder for folder in (*folders, "") for base in bases)
                added += map(str, filter(Path.is_dir, candidates))
    return dict(sorted(digests.items()))
