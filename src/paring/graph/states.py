"""Loading tensors into a model by name."""

from collections.abc import Mapping

from torch import Tensor, nn


def assign_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load the tensors in `state` into the model. Any tensor that `state` lacks stays as it is.

    They are put into the model's own state dict first, because a plain mapping lacks the version numbers that some
    modules insist on.
    """
    complete = model.state_dict()
    complete.update(state)
    model.load_state_dict(complete)
