"""ONNX's QuantizeLinear, DequantizeLinear and integer Clip, as calls that both of torch's exporters record."""

from typing import Any

import torch
from torch import Tensor

from paring.layers.quantizers.groups import spread

OPSET = 21


def _along(values: Tensor, x: Tensor, block: int) -> Tensor:
    if block:
        return spread(values, block, x.shape[1])
    return values.reshape(-1, *[1] * (x.dim() - 1)) if values.dim() else values


def _attributes(scale_rank: int, block: int) -> dict[str, int]:
    return {"axis": 1, "block_size": block} if block else {"axis": 0} if scale_rank else {}


class _Traced(torch.autograd.Function):
    """Computes real values, since the TorchScript exporter follows the branches that they choose."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, first: Tensor, second: Tensor, block: int) -> Tensor:
        if name == "Clip":
            return x.float().clamp(first.float(), second.float()).to(x.dtype)
        if name == "DequantizeLinear":
            return (x.float() - _along(second, x, block).float()) * _along(first, x, block)
        limits = torch.iinfo(second.dtype)
        return ((x / first).round() + second.float()).clamp(limits.min, limits.max).to(second.dtype)

    @staticmethod
    def symbolic(graph: Any, name: str, x: Any, first: Any, second: Any, block: int) -> Any:
        attributes = _attributes(name == "DequantizeLinear", block)
        return graph.op(name, x, first, second, **{f"{key}_i": value for key, value in attributes.items()})


def _emit(name: str, x: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype, block: int = 0) -> Tensor:
    if not torch.compiler.is_exporting():
        result: Tensor = _Traced.apply(name, x, first, second, block)
        return result
    attributes: dict[str, Any] = _attributes(first.dim(), block)
    return torch.onnx.ops.symbolic(name, (x, first, second), attributes, dtype=dtype, shape=x.shape, version=OPSET)


def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _emit("QuantizeLinear", x, scale, zero_point, zero_point.dtype)


def dequantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor, block: int = 0) -> Tensor:
    """With a `block`, so many entries along axis 1 share a scale."""
    return _emit("DequantizeLinear", x, scale, zero_point, torch.float32, block)


def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _emit("Clip", x, low, high, x.dtype)
