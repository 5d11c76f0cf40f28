"""Gathering a language model's compressed weights, listing them for the summary, and writing them to its file."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paring.calibration.blockwise.work import Outcome, Result, dequantized
from paring.errors import ParingError, WrongFileError
from paring.formats.coded import Coded
from paring.formats.nm import check_sparsity
from paring.graph.blocks import Stack
from paring.graph.trees import NamedTensors
from paring.graph.weights import transposed_if_needed
from paring.records.summaries import LayerRow
from paring.targets.graphs import LanguageParts


def _digest(tensor: Tensor) -> str:
    """Return a hash of the tensor's values in float32. Adding zero makes -0.0 count as 0.0."""
    return hashlib.sha256((tensor.detach().float().cpu() + 0.0).contiguous().numpy().data).hexdigest()


@dataclass
class Writer(ABC):
    """Gathers a model's tensors, and writes them to a file. A subclass does so for one file format.

    A weight is [outputs, inputs]. It is either a plain tensor, or `Coded`: quantized codes with their scales.
    """

    stack: Stack  # the dense model, taken apart into its blocks
    language: LanguageParts  # the tokenizer, and the settings for generation
    config: Any  # transformers' configuration of the model to write
    rows: list[LayerRow] = field(default_factory=list)
    """The summary's row for each layer."""
    digests: dict[str, str] = field(default_factory=dict)
    """The digest of each tensor that must come back from the file as it was."""

    @abstractmethod
    def add(self, key: str, tensor: Tensor) -> None:
        """Add a tensor as it is."""

    @abstractmethod
    def add_weight(self, name: str, layer: nn.Module, weight: Result) -> None:
        """Add the weight of the layer `name`, which is given as values or as codes. This must also call `expect`."""

    def add_empty(self, prefix: str, block: nn.Module) -> None:
        """Add a block that passes its input on unchanged, in as few bytes as the format allows."""
        raise NotImplementedError  # only some formats have such blocks

    @abstractmethod
    def write(self, path: Path) -> None:
        """Write all that was added."""

    def expect(self, key: str, tensor: Tensor) -> None:
        """Note the values that the file must give back for this key. They must be finite."""
        if not tensor.isfinite().all():
            raise ParingError(f"{key} is not finite in {tensor.dtype}")
        self.digests[key] = _digest(tensor)

    def differences(self, loaded: nn.Module) -> list[str]:
        """Return the keys at which a model that was loaded from the file differs from what was added."""
        state = loaded.state_dict()
        return [key for key, digest in self.digests.items() if key not in state or _digest(state[key]) != digest]

    def add_part(
        self,
        layers: Mapping[str, nn.Module],
        state: NamedTensors,
        outcome: Outcome,
        model_prefix: str = "",
        file_prefix: str = "",
    ) -> None:
        """Add a part of the model: one block, or all that lies outside the blocks. Each layer also gets a summary row.

        A tensor is taken from `outcome` if it was compressed, and otherwise from `state`, the part's state dict. The
        names in `layers`, `state` and `outcome` lack the part's prefix, such as "model.layers.3.". The prefix in the
        file differs from that in the model if earlier blocks were removed.
        """
        for name, layer in layers.items():
            result = (
                outcome.results[name]
                if name in outcome.results
                else transposed_if_needed(layer, state[f"{name}.weight"])
            )
            self.add_weight(file_prefix + name, layer, result)
            weight = dequantized(result)
            sparsity = int((weight == 0).sum()) / weight.numel()
            row = LayerRow(
                name=model_prefix + name,
                weights=weight.numel(),
                shape=list(weight.shape),
                sparsity=sparsity,
                masked=sparsity if name in outcome.patterns else None,  # only a pruned layer is in `patterns`
                pattern=None,
                weight_bits=32,  # 32 stands for floats, and is replaced below if the layer is quantized
                activation_bits=32,
            )
            if pattern := outcome.patterns.get(name):  # only N:M pruning has a pattern, a dict of `n` and `m`
                if not check_sparsity(weight, **pattern):
                    raise WrongFileError(f"the weights lack the pruning pattern of {model_prefix}{name}")
                row["pattern"] = f"{pattern['n']}:{pattern['m']}"
            if isinstance(result, Coded):  # its `form` is its number format
                row["weight_bits"] = result.form.bits
                row["format"] = result.form.title
                if getattr(result.form, "rounds_inputs", False):
                    row["activation_bits"] = 8
            self.rows.append(row)
        for key, tensor in state.items():
            if file_prefix + key not in self.digests:  # the layers' weights have been added above
                self.add(file_prefix + key, dequantized(outcome.results.get(key, tensor)).to(tensor.dtype))
