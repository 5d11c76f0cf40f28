"""Finding a model that remembers one call in the next, which an exported file cannot do."""

import torch
from torch import nn

from paring.errors import ParingError, name_some
from paring.graph.calls import copy_of, probe
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors, cloned, map_floats, tensors_in


def _held_tensors(model: nn.Module) -> NamedTensors:
    """Return a copy of each buffer, and of each tensor that a module keeps in a plain attribute."""
    held = dict(model.named_buffers())
    for name, module in model.named_modules():
        plain = {
            key: value for key, value in vars(module).items() if key not in ("_parameters", "_buffers", "_modules")
        }
        # `path[0]` is the attribute that holds the tensor, perhaps inside a list or a dict. The root's `name` is empty.
        held |= {f"{name}.{path[0]}".lstrip("."): tensor for path, tensor in tensors_in(plain).items()}
    return cloned(held)  # type: ignore[no-any-return]


def require_stateless(model: nn.Module, inputs: Inputs) -> None:
    """Refuse a model whose output depends on its previous call. A cache, which changes no output, is fine."""
    other_inputs = map_floats(lambda x: x + 1, inputs)
    model = copy_of(model)
    before = _held_tensors(model)
    probe(model, other_inputs)  # runs the model in evaluation
    changed = [
        name for name, after in _held_tensors(model).items() if name not in before or not after.equal(before[name])
    ]
    if not changed:
        return
    # The first call follows a call on other inputs and the second does not, so any memory shows as a difference.
    first, second = probe(model, inputs), probe(model, inputs)
    if first.shape != second.shape or not torch.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True):
        raise ParingError(
            f"the model keeps state from one call to the next, in {name_some(changed)}, and a file cannot. "
            "Make the forward take that state as an input, and return the new one"
        )
