"""Telling whether a tensor that was loaded is the one that was written."""

import hashlib

from torch import Tensor


def digest_of(tensor: Tensor) -> str:
    """Return a hash of the tensor's values in float32. Adding zero makes -0.0 count as 0.0."""
    return hashlib.sha256((tensor.detach().float().cpu() + 0.0).contiguous().numpy().data).hexdigest()
