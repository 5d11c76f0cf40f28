"""From compressed layers to the file that ships, with an account of what it holds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from paring.calibration.blockwise.work import Outcome, weight_in
from paring.errors import WrongFileError, name_some
from paring.formats.coded import Coded
from paring.formats.nm import check_sparsity
from paring.graph.weights import turned
from paring.layers.recipe import recipe_of
from paring.records.summaries import LayerRow


class Writer(ABC):
    """Gathers a model's tensors. A layer's weight is [outputs, inputs]."""

    @abstractmethod
    def add(self, key: str, tensor: Tensor) -> None:
        """Add a tensor as it is, unless `add_weight` has added it."""

    @abstractmethod
    def add_weight(self, name: str, layer: nn.Module, weight: Tensor | Coded) -> None:
        """Add the weight of the layer `name`, as values or as codes."""

    def add_empty(self, prefix: str, block: nn.Module) -> None:
        """Add a block that passes its input on, in as few bytes as the format allows."""
        raise NotImplementedError

    @abstractmethod
    def write(self, path: Path) -> None:
        """Write all that was added."""

    @abstractmethod
    def differences(self, loaded: nn.Module) -> list[str]:
        """Return the keys at which a model that was loaded from the file differs from what was added."""


class Shipment:
    """Hands a model's parts to a `writer`, and keeps a row of the summary for each layer."""

    def __init__(self, model: nn.Module, writer: Writer) -> None:
        self.writer = writer
        self.recipe = recipe_of(model)
        self.rows: list[LayerRow] = []
        self.broken: list[str] = []
        """The layers that lack the pattern which they were given."""

    def add(
        self,
        layers: Mapping[str, nn.Module],
        state: Mapping[str, Tensor],
        outcome: Outcome,
        old: str = "",
        new: str = "",
    ) -> None:
        """Add a part of the model. Its names are given without their prefix, which is `old` and becomes `new`."""
        for name, layer in layers.items():
            result = outcome.results[name] if name in outcome.results else turned(layer, state[f"{name}.weight"])
            self.writer.add_weight(new + name, layer, result)
            weight = weight_in(result)
            zeros = int((weight == 0).sum()) / weight.numel()
            row = LayerRow(
                name=old + name,
                weights=weight.numel(),
                shape=list(weight.shape),
                sparsity=zeros,
                masked=zeros if name in outcome.patterns else None,
                pattern=None,
                weight_bits=32,
                activation_bits=32,
            )
            if pattern := outcome.patterns.get(name):
                if check_sparsity(weight, **pattern):
                    row["pattern"] = f"{pattern['n']}:{pattern['m']}"
                else:
                    self.broken.append(old + name)
            if isinstance(result, Coded):
                row["weight_bits"] = result.form.bits
                row["format"] = result.form.title
                if getattr(result.form, "rounds_inputs", False):
                    row["activation_bits"] = 8
            self.rows.append(row)
        for key, tensor in state.items():
            changed = outcome.results.get(key)
            self.writer.add(new + key, tensor if changed is None else weight_in(changed).to(tensor.dtype))

    def write(self, path: Path) -> None:
        """Write the file, unless a layer lacks its pattern."""
        if self.broken:
            raise WrongFileError(f"the weights lack the pruning pattern of {name_some(self.broken)}")
        self.writer.write(path)
