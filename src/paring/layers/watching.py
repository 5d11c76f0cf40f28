"""Watching what some of a model's modules take and give while it runs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Size, Tensor, nn

from paring.graph.calls import Module, call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.patching import Forward


@contextmanager
def hooked(hooks: Mapping[Module, Forward], *, before: bool = False, **options: bool) -> Iterator[None]:
    """Give each module its forward hook, or with `before` its pre-hook, until the context ends.

    `options` are those of torch's `register_forward_hook` or `register_forward_pre_hook`.
    """
    with ExitStack() as handles:
        for module, hook in hooks.items():
            register = module.register_forward_pre_hook if before else module.register_forward_hook
            handles.enter_context(register(hook, **options))
        yield


def output_shapes(model: nn.Module, example: Inputs, modules: Iterable[nn.Module]) -> list[tuple[nn.Module, Size]]:
    """Run `example`, and return (module, output shape) for each call of one of `modules` that returns a tensor."""
    shapes = []

    def record_shape(module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Tensor):
            shapes.append((module, output.shape))

    with hooked(dict.fromkeys(modules, record_shape)), evaluating(model):
        call(model, example)
    return shapes
