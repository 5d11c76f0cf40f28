"""What a deployment target declares about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paring.plugins.needs import Check, Defaults, Need, Unused
from paring.records.summaries import Summary


@dataclass(frozen=True)
class Target:
    """What `target=name` stands for: a runtime, and the file that it runs.

    These fields describe the runtime and its files:
    - `title` names the runtime.
    - `backend` is a `Backend`, or its import path, so that a config can be checked without torch.
    - `file_name` is the file of a model with one graph. `other_files` are globs of what else the backend writes.
    - `requires` is the earliest release that runs the file, and `packages` are what pip installs to run it.
      `written_with` are the packages that write it. A run records the versions of both lists.
    - `script` holds the functions that are copied into a run's `predict.py`, so each must do its own imports. One of
      them is `load`, which takes the file's path, and returns a function that maps a list of NumPy arrays to the
      outputs by their names.

    These tell training what to simulate:
    - With `fuses`, the runtime's conv kernel adds a residual shortcut and applies any activation before it rounds its
      output. Otherwise only a ReLU comes before that rounding.
    - Without `zero_points`, every tensor is signed int8 around zero, and biases stay float.
    - With `products_only`, only matrix products have low-precision kernels, and all else runs in 16 bits.
    - With `dynamic_inputs`, a linear layer rounds each row of its input to that row's own range, at run time. So does a
      conv whose output is not rounded, for each sample.
    - With `float_gates`, a hard-swish is computed in float from its rounded input. So is a SiLU whose channels have
      factors. Otherwise their gate, which is the sigmoid or hard sigmoid in them, is rounded too.
    - Without `expands_weights`, a layer that computes in float cannot store integers, and so is not quantized.
    - `takes_groups` gets a weight's shape, its bits and a group size, and says whether such groups can each have a
      scale. If not, the weight has a scale for each output channel. `group_scales` is the type of the groups' scales.
    - `formats` are the values of `quant.format` that the runtime can run.
    - With `packs_zeros`, pruned weights take fewer bytes. With `packs_bits`, each bit less in a weight saves its share.

    These shape the config:
    - `supports` lists the needs of tasks and methods that the target meets; `plugins.needs.NEEDS` spells them out. For
      a task whose needs it does not meet, the target named in `otherwise` is used instead.
    - With `weights_only`, the runtime has its own code for a language model. So the file holds no graph, and its input
      is a prompt.
    - `implies` are overrides that come with this target, unless the user sets those keys.
    - `defaults`, `check` and `unused` each take a config. `defaults` returns default values, `check` refuses values
      that cannot work, and `unused` yields the keys that have no effect.

    These take a finished run's summary, and return text:
    - `usage` also takes the file's path, and returns the lines that run the file.
    - `notes` returns what the terminal says about how the file was measured.
    - `documents` returns further blocks of text for the files beside the model's.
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
    dynamic_inputs: bool = False
    float_gates: bool = False
    expands_weights: bool = True
    takes_groups: Callable[[Sequence[int], int, int], bool] = lambda shape, bits, size: True
    group_scales: str = "float32"
    formats: tuple[str, ...] = ("int",)
    packs_zeros: bool = False
    packs_bits: bool = True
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
        """Return the name of the file that holds this graph. If a model has only one graph, that is named `model`."""
        return graph + Path(self.file_name).suffix
