"""What a target for language models is. Such a model is written layer by layer, as its blocks are compressed."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paring.formats.coded import Coded, Format
from paring.graph.blocks import Stack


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


class LanguageTarget(ABC):
    """`settings` are the config's `quant` section."""

    def __init__(self, stack: Stack, tokenizer: Any, generation: Any, settings: dict[str, Any]) -> None:
        self.stack, self.tokenizer, self.generation, self.settings = stack, tokenizer, generation, settings

    @abstractmethod
    def writer(self, config: Any = None) -> Writer:
        """Return a writer for the model's own configuration, or for another one."""

    def needs_every_block(self, config: Any) -> str | None:
        """Return why the runtime would misread a model that has lost blocks and so has this configuration."""
        return None

    @abstractmethod
    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        """Return the formats that a layer can take, from the narrowest up to the one that it gets without a budget.

        `bits` are the layer's own, if it has any. A layer that can take none stays as it is.
        """

    @abstractmethod
    def together(self, names: Collection[str]) -> Iterable[list[str]]:
        """Divide layers into the sets that the runtime needs in one format."""

    @abstractmethod
    def bytes_besides(self, forms: Collection[str], gone: tuple[str, ...]) -> float:
        """Return the file's size, less the weights of the layers in `forms` and all whose keys start as in `gone`."""
