"""Which formats a folder for transformers and vLLM can hold."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.config.schema import PluginConfig
from paring.errors import ParingError
from paring.formats.coded import Coded, Format
from paring.formats.groups import Fp8Format, IntegerFormat
from paring.graph.experts import EXPERT
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.recipe import note_fallback
from paring.models.language_models import folder_settings, load_language_model
from paring.targets.transformers.model_folder import ModelFolder, packing, packs
from paring.targets.weights.backend import WeightsBackend

WITH_ZERO_POINTS = (4, 8)  # the widths at which vLLM has kernels for them
_HEADER_BYTES = 90  # at most, for a tensor's type, shape and place in its file


def format_for(name: str, inputs: int, bits: int, settings: PluginConfig, dtype: torch.dtype) -> IntegerFormat:
    packing()
    size = settings.group_size if (settings.group_size or inputs) < inputs else None
    if size and inputs % size:
        fitting = max(smaller for smaller in range(1, size) if inputs % smaller == 0 and smaller.bit_count() == 1)
        raise ParingError(f"quant.group_size={size} does not divide the {inputs:,} inputs of {name}; try {fitting}")
    kind = Fp8Format if settings.format == "fp8" else IntegerFormat
    return kind(bits, size, settings.symmetric, dtype, bool(settings.activation_bits))


class FolderBackend(WeightsBackend):
    def load(self, path: Path, *, trusted: bool = False) -> nn.Module:
        return load_language_model(folder_settings(path).changed(trust_remote_code=trusted), quantized=True).eval()

    def require_writable(self, model: nn.Module, quant: PluginConfig) -> None:
        for name, layer in compressed_layers(model).items():
            if layer.weight_quantizer is None:
                continue
            form = format_for(name, layer.raw_weight.shape[1], layer.weight_quantizer.bits, quant, torch.float32)
            if not form.symmetric and form.bits not in WITH_ZERO_POINTS:
                raise ParingError(f"vLLM loads zero points only with 4 or 8 bits, and {name} has {form.bits}")

    def coded(self, name: str, layer: CompressedLayer) -> Coded:
        """Return a quantized layer's weight as codes, with its scales rounded to the checkpoint's precision."""
        assert layer.weight_quantizer is not None
        weight = layer.deployed().weight
        form = format_for(name, weight.shape[1], layer.weight_quantizer.bits, self.language.quant, self.stack.dtype)
        scale, low, _ = (
            form.groups(part.expand_as(weight))[..., 0] for part in layer.weight_quantizer.grid(layer.masked_weight())
        )
        found = form.coded(
            weight, {"scales": scale, "zeros": torch.full_like(scale, 1 << form.bits - 1) if form.symmetric else -low}
        )
        if not torch.allclose(found.weight(), weight, 1e-4, 0):
            raise ParingError(f"the grid of {name} is not the one that quant.group_size and quant.symmetric describe")
        return found.rescaled(torch.ones_like(scale))

    def writer(self, config: Any = None) -> ModelFolder:
        model = self.stack.model
        return ModelFolder(
            model, config or model.config, self.stack.dtype, self.language.tokenizer, self.language.generation
        )

    def _format(self, name: str, inputs: int, bits: int) -> IntegerFormat:
        form = format_for(name, inputs, bits, self.language.quant, self.stack.dtype)
        if hasattr(self.stack.model.get_submodule(name), "routed") or bits not in WITH_ZERO_POINTS:
            return replace(form, symmetric=True)
        return form

    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        widest = self._format(name, inputs, bits or self.language.quant.weight_bits)
        if widest.symmetric and not self.language.quant.symmetric:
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
            total += (3 - self.language.quant.symmetric) * (len(f"{name}.weight_zero_point") + _HEADER_BYTES)
            total -= model.get_parameter(f"{name}.weight").numel() * self.stack.dtype.itemsize
        return total
