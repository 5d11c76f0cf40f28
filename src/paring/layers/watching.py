"""Watching what some of a model's modules take and give while it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Size, Tensor, nn

from paring.graph.calls import Module, call, evaluating
from paring.graph.inputs import Inputs


@contextmanager
def hooked(hooks: Mapping[Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each module its forward hook, until the context ends."""
    with ExitStack() as handles:
        for module, hook in hooks.items():
            handles.enter_context(module.register_forward_hook(hook))
        yield


def output_shapes(model: nn.Module, example: Inputs, modules: Iterable[nn.Module]) -> list[tuple[nn.Module, Size]]:
    """Run `example`, and return (module, output shape) for each call of one of `modules` that returns a tensor."""
    shapes = []

    def note(module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Tensor):
            shapes.append((module, output.shape))

    with hooked(dict.fromkeys(modules, note)), evaluating(model):
        call(model, example)
    return shapes
