"""Setting aside the validation and test samples that a data set does not bring."""

from typing import Any

import torch
from torch import Tensor

from paring.config.schema import DataConfig
from paring.errors import ParingError
from paring.system.seeding import generator_for

_MAX_HELD_OUT = 5000


def _hold_out(splits: dict[str, Tensor], strata: Tensor, name: str, share: float, seed: int) -> None:
    """Move a seeded, stratified sample out of `train`, leaving each class at least one sample."""
    train = splits["train"]
    train = train[torch.randperm(len(train), generator=generator_for(seed, name))]
    share = min(share, _MAX_HELD_OUT / len(train)) if name == "val" else share
    held, kept = [], []
    by_class = strata[train].sort(stable=True)
    for members in train[by_class.indices].split(by_class.values.unique_consecutive(return_counts=True)[1].tolist()):
        count = min(max(round(share * len(members)), 1), len(members) - 1)
        held.append(members[:count])
        kept.append(members[count:])
    splits.update({name: torch.cat(held).sort().values, "train": torch.cat(kept).sort().values})


def complete_splits(
    splits: dict[str, Tensor],
    strata: Tensor,
    *,
    val_share: float,
    test_share: float,
    seed: int,
    noun: str,
    val_from: str = "train",
) -> set[str]:
    """`splits` maps names to indices. Without `test`, `val` becomes it. Returns those that came out of `train`."""
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    if val_from == "test" and "val" not in splits and "test" in splits:
        test = splits["test"][torch.randperm(len(splits["test"]), generator=generator_for(seed, "halves"))]
        if len(test := test[strata[test].argsort(stable=True)]) < 2:
            raise ParingError(f"data.val_from=test needs at least two test {noun}")
        splits.update(test=test[::2].sort().values, val=test[1::2].sort().values)
    cut = {"val", "test"} - splits.keys()
    for name, share in (("test", test_share), ("val", val_share)):
        if name not in splits:
            _hold_out(splits, strata, name, share, seed)
            if not len(splits[name]):
                raise ParingError(f"there are too few {noun} to set a {name} split aside; each class needs three")
    # Shuffled once, so that the first N of the split are a fair sample.
    splits["val"] = splits["val"][torch.randperm(len(splits["val"]), generator=generator_for(seed, "order"))]
    if len(splits["train"]) < 2:
        raise ParingError(f"training needs at least two {noun}")
    return cut


def shares_in(settings: DataConfig) -> dict[str, Any]:
    """Return the keywords of `complete_splits` that a data config sets."""
    return {
        "val_share": settings.val_share,
        "test_share": settings.get("test_share", 0),
        "seed": settings.split_seed,
        "val_from": settings.val_from,
    }
