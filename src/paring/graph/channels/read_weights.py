"""Seeing `F.linear(x, layer.weight)`, as the attention of Swin and BEiT writes it, as a call of that layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Redirecting(TorchFunctionMode):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers, self.running = {id(layer._parameters.get("weight")): layer for layer in layers}, False

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.running or (layer := self.layers.get(id(weight))) is None:
            return F.linear(input, weight, bias)
        output: Tensor = layer(input)
        if bias is (own := layer._parameters["bias"]):
            return output
        return output + (0 if bias is None else bias) - (0 if own is None else own)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))


def read_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers whose weight a parent reads, other than those of torch's own attention."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and getattr(layer, "exposed", False)
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention)
    }


@contextmanager
def reads_as_calls(model: nn.Module) -> Iterator[None]:
    """Within, hooks see such a layer's inputs and outputs, unless it is masked or rounded."""
    mode = _Redirecting(layers := list(read_layers(model).values()))
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: setattr(mode, "running", True)))
            stack.enter_context(
                layer.register_forward_hook(lambda *_: setattr(mode, "running", False), always_call=True)
            )
        if layers:
            stack.enter_context(mode)
        yield
