"""From compressed layers to the file that ships, with an account of what it holds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from paring.calibration.blockwise.block_fit import Outcome, weight_in
from paring.errors import WrongFileError, name_some
from paring.formats.coded import Coded
from paring.formats.nm import check_sparsity
from paring.graph.weights import turned
from paring.layers.recipe import recipe_of
from paring.records.summaries import LayerRow


class Writer(ABC):
    """Gathers a model's tensors. A layer's weight is [outputs, inputs]."""

    @abstractmethod
    def add(self, key: str, tensor: Tensor) -> None: ...

    @abstractmethod
    def add_weight(self, name: str, layer: nn.Module, weight: Tensor | Coded) -> None: ...

    def add_empty(self, prefix: str, block: nn.Module) -> None:
        """Add a block that passes its input on, in as few bytes as the format allows."""
        raise NotImplementedError

    @abstractmethod
    def write(self, path: Path) -> None: ...

    @abstractmethod
    def differences(self, loaded: nn.Module) -> list[str]:
        """Return the keys at which a model that was loaded from the file differs from what was added."""


class Shipment:
    def __init__(self, model: nn.Module, writer: Writer) -> None:
        self.writer, self.recipe, self.rows = writer, recipe_of(model), list[LayerRow]()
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
            weight, pattern = weight_in(result), outcome.patterns.get(name)
            holds, zeros = pattern and check_sparsity(weight, **pattern), int((weight == 0).sum()) / weight.numel()
            if pattern and not holds:
                self.broken.append(old + name)
            row = LayerRow(
                name=old + name,
                weights=weight.numel(),
                shape=list(weight.shape),
                sparsity=zeros,
                masked=zeros if name in outcome.patterns else None,
                pattern=f"{pattern['n']}:{pattern['m']}" if pattern and holds else None,
                weight_bits=32,
                activation_bits=32,
            )
            if isinstance(result, Coded):
                row.update({"weight_bits": result.form.bits, "format": result.form.title})
                row["activation_bits"] = 8 if getattr(result.form, "rounds_inputs", False) else 32
            self.rows.append(row)
        for key, tensor in state.items():
            changed = outcome.results.get(key)
            self.writer.add(new + key, tensor if changed is None else weight_in(changed).to(tensor.dtype))

    def write(self, path: Path) -> None:
        if self.broken:
            raise WrongFileError(f"the weights lack the pruning pattern of {name_some(self.broken)}")
        self.writer.write(path)
