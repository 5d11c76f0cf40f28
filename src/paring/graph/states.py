"""Loading tensors into a model by name."""

from collections.abc import Mapping

from torch import Tensor, nn


def assign_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load tensors from a plain mapping, which lacks the version numbers that some modules insist on."""
    whole = model.state_dict()
    whole.update(state)
    model.load_state_dict(whole)
