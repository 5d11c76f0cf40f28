"""ONNX's QuantizeLinear, DequantizeLinear and integer Clip, as calls that both of torch's exporters record."""

from typing import Any

import torch
from torch import Tensor

OPSET = 21


def _along(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 1)) if values.dim() else values


class _Traced(torch.autograd.Function):
    """Computes real values, since the TorchScript exporter follows the branches that they choose."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        if name == "Clip":
            return x.float().clamp(first.float(), second.float()).to(x.dtype)
        if name == "DequantizeLinear":
            return (x.float() - _along(second, x).float()) * _along(first, x)
        limits = torch.iinfo(second.dtype)
        return ((x / first).round() + second.float()).clamp(limits.min, limits.max).to(second.dtype)

    @staticmethod
    def symbolic(graph: Any, name: str, x: Any, first: Any, second: Any) -> Any:
        return graph.op(name, x, first, second, **({"axis_i": 0} if name == "DequantizeLinear" else {}))


def _emit(name: str, x: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    if not torch.compiler.is_exporting():
        result: Tensor = _Traced.apply(name, x, first, second)
        return result
    attributes: dict[str, Any] = {"axis": 0} if first.dim() else {}
    return torch.onnx.ops.symbolic(name, (x, first, second), attributes, dtype=dtype, shape=x.shape, version=OPSET)


def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _emit("QuantizeLinear", x, scale, zero_point, zero_point.dtype)


def dequantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _emit("DequantizeLinear", x, scale, zero_point, torch.float32)


def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _emit("Clip", x, low, high, x.dtype)
