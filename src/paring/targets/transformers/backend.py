"""The backend that writes a folder for transformers and vLLM, and chooses among the formats that it can hold.

A format says how a quantized weight is stored: its bits, its groups and whether it has zero points. A layer is "packed"
if the folder holds it as integer codes with their scales. The base class sets `self.stack`, the dense model taken apart
into its transformer blocks, and `self.language`, the run's settings, of which `quant` is the config's section `quant`.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from paring.config.schema import PluginConfig
from paring.errors import ParingError
from paring.formats.coded import Coded, Format
from paring.formats.groups import Fp8Format, IntegerFormat
from paring.graph.blocks import weight_of
from paring.graph.experts import EXPERT
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.recipe import note_fallback
from paring.models.language_models import folder_settings, load_language_model
from paring.targets.transformers.model_folder import ModelFolder, can_pack, import_packer
from paring.targets.weights.backend import WeightsBackend

_BITS_WITH_ZERO_POINTS = (4, 8)  # the bit widths at which vLLM has kernels for weights with zero points
_HEADER_BYTES = 90  # the most that a tensor's type, shape and offsets take in its file's header


def format_for(name: str, inputs: int, bits: int, settings: PluginConfig, dtype: torch.dtype) -> IntegerFormat:
    """Return the format that the `quant` settings give a layer with this many `inputs`.

    If a group would cover all the inputs, the format has no groups, but one scale for each row.
    """
    import_packer()  # this imports compressed-tensors, so that a missing package is reported before any work
    group_size = None
    if settings.group_size and settings.group_size < inputs:
        group_size = settings.group_size
        if inputs % group_size:
            # Suggest the largest smaller power of two that divides the inputs.
            fitting = math.gcd(inputs, 2 ** int(math.log2(group_size)))
            raise ParingError(
                f"quant.group_size={group_size} does not divide the {inputs:,} inputs of {name}; try {fitting}"
            )
    format_class = Fp8Format if settings.format == "fp8" else IntegerFormat
    return format_class(bits, group_size, settings.symmetric, dtype, rounds_inputs=bool(settings.activation_bits))


class FolderBackend(WeightsBackend):
    """Writes a language model as a folder, and scores it as transformers loads it."""

    writer_class = ModelFolder

    def load(self, path: Path, *, trusted: bool = False) -> nn.Module:
        """Load the folder with its weights unpacked. Only a `trusted` folder may run code that it brings."""
        return load_language_model(folder_settings(path).changed(trust_remote_code=trusted), quantized=True).eval()

    def require_writable(self, model: nn.Module, quant: PluginConfig) -> None:
        """Refuse a quantized layer whose group size does not fit it, or whose zero points vLLM could not load."""
        for name, layer in compressed_layers(model).items():
            if layer.weight_quantizer is None:
                continue
            # The last argument is the type of the scales, which does not matter for this check.
            layer_format = format_for(
                name, layer.raw_weight.shape[1], layer.weight_quantizer.bits, quant, torch.float32
            )
            if not layer_format.symmetric and layer_format.bits not in _BITS_WITH_ZERO_POINTS:
                raise ParingError(f"vLLM loads zero points only with 4 or 8 bits, and {name} has {layer_format.bits}")

    def coded(self, name: str, layer: CompressedLayer) -> Coded:
        """Return a quantized layer's weight as codes, with its scales rounded to the checkpoint's precision."""
        assert layer.weight_quantizer is not None
        weight = layer.deployed().weight
        layer_format = format_for(
            name, weight.shape[1], layer.weight_quantizer.bits, self.language.quant, self.stack.dtype
        )
        grid = layer.weight_quantizer.grid(layer.masked_weight())
        # The grid is the scale and the lowest and highest level. Each is the same within a group, so take the first.
        scale, low, _ = (layer_format.groups(values.expand_as(weight))[..., 0] for values in grid)
        # A zero point is the code that stands for 0.0. Codes count from 0, which is the lowest level.
        zeros = torch.full_like(scale, layer_format.middle) if layer_format.symmetric else -low
        coded = layer_format.coded(weight, {"scales": scale, "zeros": zeros})
        if not torch.allclose(coded.weight(), weight, rtol=1e-4, atol=0):
            raise ParingError(f"the grid of {name} is not the one that quant.group_size and quant.symmetric describe")
        return coded.rescaled(torch.ones_like(scale))  # multiplying by one only rounds the scales

    def _format(self, name: str, inputs: int, bits: int) -> IntegerFormat:
        """Return a layer's format at these bits.

        It is symmetric wherever zero points would not load: in a mixture's experts, whose layers are marked `routed`,
        and at the bit widths for which vLLM has no such kernel.
        """
        layer_format = format_for(name, inputs, bits, self.language.quant, self.stack.dtype)
        if hasattr(self.stack.model.get_submodule(name), "routed") or bits not in _BITS_WITH_ZERO_POINTS:
            return replace(layer_format, symmetric=True)
        return layer_format

    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        """Return the formats that a layer can take, with the fewest bits first.

        The layer normally gets the last one, and `quant.size_budget` may choose another. `inputs` is its number of
        input features, and `bits` is the bit width that was set for this layer in particular, or None.
        """
        widest = self._format(name, inputs, bits or self.language.quant.weight_bits)
        wants_zero_points = not self.language.quant.symmetric
        if wants_zero_points and widest.symmetric:
            if widest.bits in _BITS_WITH_ZERO_POINTS:
                cause = "transformers cannot load a packed expert's zero points"
            else:
                cause = "vLLM loads zero points only with 4 or 8 bits"
            # This records the remark for the run's summary.
            note_fallback(self.stack.model, name, f"its grid is symmetric, since {cause}", method="quant")
        # Only a layer inside the transformer's blocks is also offered fewer bits, from 2 up.
        narrower = range(2, widest.bits) if self.stack.in_blocks(name) else ()
        return [*(self._format(name, inputs, fewer_bits) for fewer_bits in narrower), widest]

    def format_group(self, name: str) -> str:
        """Return the same key for the layers that vLLM joins into one matrix.

        It joins an attention's q, k and v projections, and also the gate and up projections. All experts share one key.
        """
        if EXPERT.match(name):
            return "experts"
        return re.sub(r"\.[kv]_proj$", ".q_proj", re.sub(r"\.up_proj$", ".gate_proj", name))

    def bytes_without(self, layer_names: Collection[str], removed: Collection[int]) -> float:
        """Return the folder's size without these layers' weights, and without the blocks numbered in `removed`."""
        model = self.stack.model
        if not layer_names:
            return self.stack.dense_bytes
        # Whether a layer can be packed depends on neither its width nor its bits, so the 1 and the 8 only stand in.
        if not all(can_pack(model.get_submodule(name), self._format(name, inputs=1, bits=8)) for name in layer_names):
            raise ParingError("quant.size_budget cannot be met, since only plain linear layers can be packed")
        # Start from all the tensors, and take away the removed blocks and the weights that will be packed.
        total: float = self.stack.bytes + sum(len(key) + _HEADER_BYTES for key in model.state_dict())
        total -= sum(tensor.nbytes for index in removed for tensor in self.stack.blocks[index].state_dict().values())
        added_tensors = 2 if self.language.quant.symmetric else 3  # the scales, the shape and any zero points
        for name in layer_names:
            # Each of those adds an entry to the header. The longest of their keys is counted for all.
            total += added_tensors * (len(f"{name}.weight_zero_point") + _HEADER_BYTES)
            total -= weight_of(model, name).numel() * self.stack.dtype.itemsize
        return total
