"""What a deployment target declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paring.plugins.needs import Check, Defaults, Need, Unused
from paring.records.summaries import Summary


@dataclass(frozen=True)
class Target:
    """What `target=name` stands for: a runtime, and the file that it runs.

    `title` names the runtime. `backend` is a `Backend`, or its import path, so that a config can be checked without
    torch. `file_name` is that of a model with one graph, and `other_files` are globs of what else the backend
    writes. `requires` is the earliest release that runs the file, and `packages` is what pip installs for that.
    A run records the versions of those, and of the packages that the file is `written_with`.

    `script` are the functions that a run's `predict.py` gets a copy of, so each has its own imports. One is `load`,
    which takes the file's path. It returns a function from a list of NumPy arrays to each output by its name.

    Training simulates what the runtime does. With `fuses`, a conv adds a shortcut and applies any activation before it
    rounds; otherwise it applies only a ReLU. Without `zero_points`, every tensor is signed int8 around zero, and
    biases stay float. With `products_only`, only matrix products have narrow kernels, and all else runs in 16 bits.
    `formats` are the values of `quant.format` that it runs. With `packs_zeros`, pruned weights take fewer bytes.

    `supports` is what tasks and methods may need of it. A task that it does not support gets the target `otherwise`.
    With `weights_only`, the runtime has its own code for the model, so the file holds no graph, and takes a prompt.
    `implies` are overrides that come with this target, unless the user sets those keys.
    `defaults`, `check` and `unused` each take a config. They give its defaults, refuse its values, and name its keys
    that have no effect.

    `usage` gives the lines that run a finished run's file, from its summary and the file's path. `notes` gives what
    the terminal says of how it was measured. `documents` gives further blocks of text for files beside it.
    """

    name: str
    title: str
    backend: str | type
    file_name: str
    requires: str
    packages: tuple[str, ...]
    script: tuple[Callable[..., Any], ...]
    written_with: tuple[str, ...] = ()
    other_files: tuple[str, ...] = ()
    fuses: bool = False
    zero_points: bool = True
    products_only: bool = False
    formats: tuple[str, ...] = ("int",)
    packs_zeros: bool = False
    supports: tuple[Need, ...] = ("graph", "whole model", "other sizes", "scan")
    otherwise: str | None = None
    weights_only: bool = False
    implies: tuple[str, ...] = ()
    defaults: Defaults = lambda config: {}
    check: Check = lambda config: None
    unused: Unused = lambda config: ()
    usage: Callable[[Summary, Path], list[str]] = lambda summary, path: []
    notes: Callable[[Summary], list[str]] = lambda summary: []
    documents: Callable[[Summary], Mapping[str, list[str]]] = lambda summary: {}

    @property
    def home(self) -> str:
        """The module that defines the target."""
        return self.backend if isinstance(self.backend, str) else self.backend.__module__

    def file_for(self, graph: str) -> str:
        """Return the name of the file that holds this graph. A model of one graph calls it `model`."""
        return graph + Path(self.file_name).suffix
