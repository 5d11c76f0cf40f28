"""The hash that ties a sensitivity table to its weights, and the check that a table suits a model.

A sensitivity table holds the model's scores with one layer at a time compressed. Its `kind` says how the layers were
compressed, such as "unstructured" for pruning, or "bits" for quantization.
"""

import hashlib
from collections.abc import Collection

from torch import nn

from paring.errors import ParingError, name_some, warn
from paring.records.scans import Table


def weights_hash(model: nn.Module) -> str:
    """Return a short digest of the parameters' names and float32 values."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        digest.update(name.encode())
        digest.update(parameter.detach().float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def require_match(table: Table, kind: str, weights: str, names: Collection[str]) -> None:
    """Refuse a table that is of another `kind`, was measured on other weights, or lacks a layer in `names`.

    `weights` is the model's `weights_hash`.
    """
    table_kind = table.get("kind", "unstructured")
    if table_kind != kind:
        raise ParingError(f"the sensitivity table is of kind {table_kind}, not {kind}")
    if "weights_hash" not in table:
        warn(
            "the sensitivity table has no weights_hash, so nothing shows that it belongs to these weights", stacklevel=2
        )
    elif table["weights_hash"] != weights:
        raise ParingError("the sensitivity table was measured on other weights; scan these, or leave it out")
    if missing := [name for name in names if name not in table["layers"]]:
        raise ParingError(f"the sensitivity table lacks {name_some(missing)}; finish the scan, or exclude them")
