"""Setting aside the validation and test samples for a data set that has none of its own."""

import torch
from torch import Tensor

from paring.config.schema import DataConfig
from paring.errors import ParingError
from paring.system.files import PlainData
from paring.system.seeding import generator_for

SPLITS = ("train", "val", "test")
Splits = dict[str, Tensor]
"""The indices of each split's samples."""
SplitIndices = dict[str, list[int]]
"""The same indices, while they are still being collected in lists."""
MOST_HELD_OUT = 5000
"""The most samples that are set aside for validation, whatever its share.

It also limits the test split that is set aside from the data passed to `paring.compress`.
"""


def shuffled(indices: Tensor, *position: object) -> Tensor:
    """Return the indices in a random order. The values in `position` seed it, so equal values give the same order."""
    return indices[torch.randperm(len(indices), generator=generator_for(*position))]


def _hold_out(splits: Splits, strata: Tensor, name: str, share: float, seed: int) -> None:
    """Move `share` of each class's samples from `train` to the new split `name`. `strata` has each sample's class.

    Each class keeps at least one sample in `train`, and gives at least one if it has two or more.
    """
    train = shuffled(splits["train"], seed, name)
    if name == "val":
        share = min(share, MOST_HELD_OUT / len(train))
    # Group the samples by class. The sort is stable, so each class stays shuffled.
    classes, order = strata[train].sort(stable=True)
    _, class_sizes = classes.unique_consecutive(return_counts=True)
    held_out = []
    for members in train[order].split(class_sizes.tolist()):
        count = min(max(round(share * len(members)), 1), len(members) - 1)
        held_out.append(members[:count])
    splits[name] = torch.cat(held_out).msort()  # `msort` sorts, and returns only the values
    splits["train"] = train[~torch.isin(train, splits[name])].msort()


def complete_splits(
    splits: Splits,
    strata: Tensor,
    *,
    val_share: float,
    test_share: float,
    seed: int,
    noun: str,
    val_from: str = "train",
) -> set[str]:
    """Add `val` and `test` to `splits` if they are missing, and return the names of those taken from `train`.

    `strata` has each sample's class. If there is a `val` but no `test`, the `val` becomes the test split. With
    `val_from="test"`, a missing `val` is made from half of `test`. `noun` is what an error calls the samples.
    """
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    if val_from == "test" and "val" not in splits and "test" in splits:
        test = shuffled(splits["test"], seed, "halves")
        test = test[strata[test].argsort(stable=True)]  # so that both halves get their share of each class
        if len(test) < 2:
            raise ParingError(f"data.val_from=test needs at least two test {noun}")
        splits.update(test=test[::2].msort(), val=test[1::2].msort())
    derived = {"val", "test"} - splits.keys()
    for name, share in (("test", test_share), ("val", val_share)):
        if name not in splits:
            _hold_out(splits, strata, name, share, seed)
            if not len(splits[name]):
                raise ParingError(f"there are too few {noun} to set a {name} split aside; each class needs three")
    # Shuffled once, so that any number of samples from the start of the split are a fair sample.
    splits["val"] = shuffled(splits["val"], seed, "order")
    if len(splits["train"]) < 2:
        raise ParingError(f"training needs at least two {noun}")
    return derived


def shares_in(settings: DataConfig) -> PlainData:
    """Return the keywords of `complete_splits` that a data config sets."""
    return {
        "val_share": settings.val_share,
        "test_share": settings.get("test_share", 0),  # a built-in data set has its own test split, and no such key
        "seed": settings.split_seed,
        "val_from": settings.val_from,
    }
