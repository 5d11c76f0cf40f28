"""Running a fresh export against its model, at the size at which it was traced and at others."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from paring.errors import ParingError
from paring.export.axes import BATCH, Axes, runs
from paring.export.runtime import Runner
from paring.export.targets import Target
from paring.graph.calls import call, flat_output, probe
from paring.layers.grids import quantizers_of
from paring.trees import Call, map_tensors, tensors_in

# Relative errors. Between quantized models, a value that rounds the other way spreads through the layers after it.
_FLOAT_LIMIT, _QUANTIZED_LIMIT = 0.01, 0.25


@torch.no_grad()
def _error(session: Runner, model: nn.Module, inputs: Call, names: Sequence[str]) -> float:
    """Infinite if the outputs differ in number or shape."""
    given = dict(zip(names, tensors_in(inputs).values(), strict=True))
    ours, theirs = session.outputs(*(given[name] for name in session.names)), tensors_in(call(model, inputs))
    # A forward that ends in `squeeze()` loses a batch of one, which the file keeps.
    if [tensor.squeeze().shape for tensor in ours] != [tensor.squeeze().shape for tensor in theirs.values()]:
        return math.inf
    actual, expected = (flat_output(side).nan_to_num(0, 0, 0) for side in (ours, list(theirs.values())))
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-6))


def _restlessness(model: nn.Module, inputs: Call) -> float:
    """How far the output moves when a few values round the other way. A barely trained, deep network can be chaotic."""
    nudged = map_tensors(lambda _, x: x * (1 + 1e-3) if x.is_floating_point() else x, inputs)
    before, after = (probe(model, given).nan_to_num(0, 0, 0) for given in (inputs, nudged))
    return float((after - before).norm() / before.norm().clamp_min(1e-6))


def _described(error: float) -> str:
    return "has outputs of other shapes than the model" if math.isinf(error) else f"is {error:.0%} off"


def size_failures(
    content: bytes, model: nn.Module, axes: Axes, names: Sequence[str], target: Target
) -> dict[str | None, str]:
    """What is wrong at another size of each dynamic axis; under None, at the example's own."""
    sizes, limit = {**axes.sizes(), BATCH: 2}, _QUANTIZED_LIMIT if quantizers_of(model) else _FLOAT_LIMIT
    try:
        session = target.open(content)
        first = _error(session, model, axes.resized(sizes), names)
    except Exception as error:  # the runtime has errors of its own
        raise ParingError(f"{target.runs_in} cannot run the exported model: {str(error)[:300]}") from error
    if first > limit and quantizers_of(model):
        limit = max(limit, 3 * _restlessness(model, axes.resized(sizes)))
    failures: dict[str | None, str] = {None: f"on the example, the file {_described(first)}"} if first > limit else {}
    for name, size in axes.sizes().items():
        # A model may need a length that its strides divide.
        wanted = (1, 3) if name == BATCH else (size + size // 2 + 1, 2 * size)
        usable = [n for n in wanted if runs(model, axes.resized({**sizes, name: n}))]
        if not usable:
            failures[name] = f"the model itself does not run at a size of {wanted[-1]}"
        for other in usable:
            try:
                distance = _error(session, model, axes.resized({**sizes, name: other}), names)
            except Exception:
                failures[name] = f"at a size of {other} it does not run"
            else:
                if distance > max(limit, 3 * first) and (
                    not quantizers_of(model)
                    or distance > 3 * _restlessness(model, axes.resized({**sizes, name: other}))
                ):
                    failures[name] = f"at a size of {other} it {_described(distance)}"
    return failures
