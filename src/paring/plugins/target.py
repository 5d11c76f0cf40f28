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
    - With `dynamic_inputs`, the runtime can find an input's range at each call. A linear layer then has a range for
      each row. A conv has one for each sample, unless its input and output both have calibrated ranges.
    - With `float_gates`, a hard-swish is computed in float from its rounded input. Otherwise the hard sigmoid in it is
      rounded too. This field applies to a SiLU as well, but only if smoothing has rescaled its input's channels.
    - With `expands_weights`, the runtime can turn stored integers back into floats for a layer that computes in float.
      Otherwise such a layer must keep its float weights.
    - `takes_groups` gets a weight's shape, its bits and a group size, and says whether such groups can each have a
      scale. If not, the weight has a scale for each output channel. `group_scales` is the type of the groups' scales.
    - `formats` are the values of `quant.format` that the runtime can run.
    - With `packs_zeros`, pruned weights take fewer bytes. With `packs_bits`, weights are stored at their own
      width, so that 4-bit weights take half the bytes of 8-bit ones.

    These shape the config:
    - `supports` lists the needs of tasks and methods that the target meets; `plugins.needs.NEEDS` spells them out. For
      a task whose needs it does not meet, the target named in `otherwise` is used instead.
    - With `holds_graph`, the file describes the model's computation. Otherwise it holds only a language model's
      weights, since the runtime has its own code for that model, and its input is a prompt.
    - `implies` are overrides that come with this target, unless the user sets those keys.
    - `defaults`, `check` and `unused` each take a config. `defaults` returns default values, `check` refuses values
      that cannot work, and `unused` yields the keys that have no effect.

    These take a finished run's summary, and return text:
    - `usage` also takes the file's path, and returns the lines that run the file.
    - `notes` returns what the terminal says about how the file was measured.
    - `documents` maps a file's name, such as README.md, to blocks of text that are appended to that file.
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
    holds_graph: bool = True
    implies: tuple[str, ...] = ()
    defaults: Defaults = lambda config: {}
    check: Check = lambda config: None
    unused: Unused = lambda config: ()
    usage: Callable[[Summary, Path], list[str]] = lambda summary, path: []
    notes: Callable[[Summary], list[str]] = lambda summary: []
    documents: Callable[[Summary], Mapping[str, list[str]]] = lambda summary: {}

    @property
    def home(self) -> str:
        """Where the target is defined: its backend's import path, or the module of a backend that is a class."""
        return self.backend if isinstance(self.backend, str) else self.backend.__module__

    def file_for(self, graph: str) -> str:
        """Return the name of the file that holds this graph. If a model has only one graph, that is named `model`."""
        return graph + Path(self.file_name).suffix
