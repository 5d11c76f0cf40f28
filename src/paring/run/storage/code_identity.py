"""Digests of the user's modules that a config names, and of those that they import. No module is run to find them."""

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

# The imports of these packages are never followed.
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
_LONGEST_FOLDER = 200  # a string of this many bytes or more is not taken for a folder's name


def _files_of(name: str, added_folders: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name and the file of each module that importing `name` would run: its packages, then itself.

    `added_folders` are folders that the user's code may put on `sys.path`.
    """
    module, *parts = name.split(".")
    if module in _LIBRARIES or module in sys.stdlib_module_names:
        return
    try:
        spec = importlib.util.find_spec(module) or PathFinder.find_spec(module, added_folders)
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
        # Each further part of the name is either a package, part/__init__.py, or a module, part.py.
        files = (path for folder in folders for path in (folder / "__init__.py", folder.with_name(f"{part}.py")))
        if path := next(filter(Path.is_file, files), None):
            yield module, path


@lru_cache(4096)
def _digest_and_imports(source: bytes, package: str) -> tuple[str, list[str], list[str]]:
    """Return a module's digest, the names that it imports, and the folders that it may add to `sys.path`.

    `package` is the package that holds the module, for its relative imports. If the source mentions `sys.path`, each of
    its short strings counts as such a folder. Comments and layout do not change the digest.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the error is reported when the module is imported
        return hashlib.sha256(source).hexdigest()[:16], [], []
    names = []
    folders = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                # `level` is the number of leading dots. One dot means `package`, and each further dot its parent.
                relative_to = package if node.level else ""
                for _ in range(node.level - 1):
                    relative_to = relative_to.rpartition(".")[0]
                # An absolute import has no `relative_to`, and `from . import d` has no `module`.
                prefix = [part for part in (relative_to, node.module) if part]
                names += [".".join([*prefix, alias.name]) for alias in node.names]
            case ast.Constant(value=str(text)):
                if b"sys.path" in source and text.isprintable() and len(text.encode()) < _LONGEST_FOLDER:
                    folders.append(text)
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):  # a call whose first argument is a string
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    names.append(name)
    # Unparsing gives the source without its comments and layout.
    return hashlib.sha256(ast.unparse(tree).encode(errors="backslashreplace")).hexdigest()[:16], names, folders


def code_of(values: PlainData) -> Digests:
    """Map the file of each module that the config `values` name or import, directly or not, to its digest.

    An installed package is followed only if the config names it.
    """
    # `code_keys` gives the code that each key of the config names, as "module.name" or "module:name".
    pending = [target.replace(":", ".") for names in code_keys(values).values() for target in names]
    named_packages = {name.partition(".")[0] for name in pending}
    looked_up = set()
    digests = {}
    added_folders: list[str] = []
    while pending:
        import_name = pending.pop()
        # An empty or relative name has no first part, and cannot be looked up.
        if import_name in looked_up or not import_name.partition(".")[0]:
            continue
        looked_up.add(import_name)
        for name, path in _files_of(import_name, added_folders):
            is_package = path.name == "__init__.py"
            is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
            key = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            if key in digests or (is_installed and name.partition(".")[0] not in named_packages):
                continue
            package = name if is_package else name.rpartition(".")[0]
            digests[key], imported, folders = _digest_and_imports(path.read_bytes(), package)
            pending += imported
            # A folder may be relative to any of these three bases. The empty name stands for the base itself.
            if folders:
                bases = (Path.cwd(), path.parent, path.parent.parent)
                candidates = (base / folder for folder in (*folders, "") for base in bases)
                added_folders += map(str, filter(Path.is_dir, candidates))
    return dict(sorted(digests.items()))
