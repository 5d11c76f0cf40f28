"""ONNX's QuantizeLinear, DequantizeLinear and integer Clip, as calls that both of torch's exporters record."""

from typing import Any

import torch
from torch import Tensor

from paring.graph.weights import per_row
from paring.layers.quantizers.groups import spread
from paring.system.files import PlainData

OPSET = 21


def for_each_entry(values: Tensor, x: Tensor, block: int) -> Tensor:
    """Shape `values`, which are scales or zero points, so that they broadcast over `x`.

    `block` is how many entries along axis 1 share a value. If it is 0, there is one value for each row, or one for all.
    """
    if block:
        return spread(values, block, x.shape[1])
    return per_row(values, x) if values.dim() else values


def _attributes(has_several_scales: bool, block: int) -> PlainData:
    """Return the attributes that say along which axis the scales run."""
    if block:
        return {"axis": 1, "block_size": block}
    return {"axis": 0} if has_several_scales else {}


class _Traced(torch.autograd.Function):
    """One of the three operators, for the TorchScript exporter.

    That exporter runs the model, and follows the branches that its values choose. So `forward` must compute the real
    result, while `symbolic` writes the ONNX node. `first` and `second` are the scale and the zero point, or the bounds
    of a Clip.
    """

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, first: Tensor, second: Tensor, block: int) -> Tensor:
        if name == "Clip":
            return x.float().clamp(first.float(), second.float()).to(x.dtype)
        if name == "DequantizeLinear":
            return (x.float() - for_each_entry(second, x, block).float()) * for_each_entry(first, x, block)
        # What is left is QuantizeLinear, whose result has the zero point's type.
        limits = torch.iinfo(second.dtype)
        return ((x / first).round() + second.float()).clamp(limits.min, limits.max).to(second.dtype)

    @staticmethod
    def symbolic(graph: Any, name: str, x: Any, first: Any, second: Any, block: int) -> Any:
        # Of the three operators, only DequantizeLinear is ever given more than one scale.
        attributes = _attributes(has_several_scales=name == "DequantizeLinear", block=block)
        # The exporter takes an attribute's type from the end of its name, where "_i" means an integer.
        return graph.op(name, x, first, second, **{f"{key}_i": value for key, value in attributes.items()})


def _emit(name: str, x: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype, block: int = 0) -> Tensor:
    """Apply the ONNX operator `name`, in a way that whichever exporter is running can record."""
    if not torch.compiler.is_exporting():  # it is true only under the newer exporter, which uses `torch.export`
        return _Traced.apply(name, x, first, second, block)  # type: ignore[no-any-return]
    attributes = _attributes(first.dim() > 0, block)  # a scale that has an axis is several scales
    return torch.onnx.ops.symbolic(name, (x, first, second), attributes, dtype=dtype, shape=x.shape, version=OPSET)


def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _emit("QuantizeLinear", x, scale, zero_point, zero_point.dtype)


def dequantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor, block: int = 0) -> Tensor:
    """Return (x - zero_point) * scale. With a `block`, so many entries along axis 1 share a scale."""
    return _emit("DequantizeLinear", x, scale, zero_point, torch.float32, block)


def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _emit("Clip", x, low, high, x.dtype)
