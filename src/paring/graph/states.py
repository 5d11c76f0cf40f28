"""Loading tensors into a model by name."""

from collections.abc import Mapping

from torch import Tensor, nn


def assign_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load the tensors in `state` into the model. Any tensor that `state` lacks stays as it is.

    The tensors are put into the model's own state dict first. That dict also carries a version number for each module,
    in its attribute `_metadata`. A plain mapping lacks those numbers, and some modules refuse to load without them.
    """
    complete = model.state_dict()
    complete.update(state)
    model.load_state_dict(complete)
