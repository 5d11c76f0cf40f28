"""Which formats a folder for transformers and vLLM can hold."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from paring.errors import ParingError
from paring.formats.coded import Format
from paring.formats.groups import Fp8Format, IntegerFormat
from paring.graph.experts import EXPERT
from paring.layers.recipe import note_fallback
from paring.targets.language import LanguageTarget
from paring.targets.transformers.model_folder import ModelFolder, packing, packs

WITH_ZERO_POINTS = (4, 8)  # the widths at which vLLM has kernels for them
_HEADER_BYTES = 90  # at most, for a tensor's type, shape and place in its file


def format_for(name: str, inputs: int, bits: int, settings: Mapping[str, Any], dtype: torch.dtype) -> IntegerFormat:
    packing()
    size = settings.get("group_size") if (settings.get("group_size") or inputs) < inputs else None
    if size and inputs % size:
        fitting = max(smaller for smaller in range(1, size) if inputs % smaller == 0 and smaller.bit_count() == 1)
        raise ParingError(f"quant.group_size={size} does not divide the {inputs:,} inputs of {name}; try {fitting}")
    kind = Fp8Format if settings.get("format") == "fp8" else IntegerFormat
    return kind(bits, size, settings.get("symmetric", True), dtype, bool(settings.get("activation_bits")))


class FolderTarget(LanguageTarget):
    def writer(self, config: Any = None) -> ModelFolder:
        model = self.stack.model
        return ModelFolder(model, config or model.config, self.stack.dtype, self.tokenizer, self.generation)

    def _format(self, name: str, inputs: int, bits: int) -> IntegerFormat:
        form = format_for(name, inputs, bits, self.settings, self.stack.dtype)
        if hasattr(self.stack.model.get_submodule(name), "routed") or bits not in WITH_ZERO_POINTS:
            return replace(form, symmetric=True)
        return form

    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        widest = self._format(name, inputs, bits or self.settings["weight_bits"])
        if widest.symmetric and not self.settings.get("symmetric", True):
            cause = "transformers cannot load a packed expert's zero points"
            if widest.bits not in WITH_ZERO_POINTS:
                cause = "vLLM loads zero points only with 4 or 8 bits"
            reason = f"its grid is symmetric, since {cause}"
            note_fallback(self.stack.model, name, reason, method="quant")
        narrower = range(2, widest.bits) if name.startswith(f"{self.stack.path}.") else ()
        return [*(self._format(name, inputs, bits) for bits in narrower), widest]

    def together(self, names: Collection[str]) -> Iterable[list[str]]:
        """vLLM joins q, k and v into one matrix, and gate and up into another. All experts share one format."""
        sets: dict[str, list[str]] = {}
        for name in names:
            joined = re.sub(r"\.[kv]_proj$", ".q_proj", re.sub(r"\.up_proj$", ".gate_proj", name))
            sets.setdefault("experts" if EXPERT.match(name) else joined, []).append(name)
        return sets.values()

    def bytes_besides(self, forms: Collection[str], gone: tuple[str, ...]) -> float:
        model = self.stack.model
        if not forms:
            return self.stack.dense_bytes
        if not all(packs(model.get_submodule(name), self._format(name, 1, 8)) for name in forms):
            raise ParingError("quant.size_budget cannot be met, since only plain linear layers can be packed")
        total: float = self.stack.bytes + sum(len(key) + _HEADER_BYTES for key in model.state_dict())
        total -= sum(tensor.nbytes for key, tensor in model.state_dict().items() if key.startswith(gone))
        for name in forms:
            total += (3 - self.settings["symmetric"]) * (len(f"{name}.weight_zero_point") + _HEADER_BYTES)
            total -= model.get_parameter(f"{name}.weight").numel() * self.stack.dtype.itemsize
        return total
