"""A user's own LightningDataModule, made repeatable and resumable."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paring.data.loading import WHOLE, Batch, Data, Shard
from paring.errors import ParingError
from paring.seeding import derive_seed, seed_everything

_LOADERS = {"train": "train_dataloader", "val": "val_dataloader", "test": "test_dataloader"}


class CustomData(Data):
    """Seeds every generator before each batch, and resumes by loading and dropping the batches already seen."""

    def __init__(self, module: Any, settings: object) -> None:
        self.module, self.notes = module, []
        seed_everything("setup")
        if hasattr(module, "prepare_data"):
            module.prepare_data()
            module.setup("fit")
        self.counts = {split: len(self._loader(split)) for split in ("train", "val")}
        if hasattr(module, "prepare_data"):
            seed_everything("setup")  # a setup that splits at random must split the same way again
            module.setup("test")
        self.counts["test"] = len(self._loader("test"))

        digest = hashlib.sha256(repr((settings, self.counts)).encode())
        for split in _LOADERS:
            if (batch := next(self._batches(split, 0, 0), None)) is None:
                raise ParingError(f"the DataModule's {_LOADERS[split]} is empty")
            digest.update(b"".join(tensor.contiguous().numpy().tobytes() for tensor in batch))
            self.shape = tuple(batch[0].shape[1:])
        self.fingerprint = digest.hexdigest()[:20]
        self.preprocessing = {"defined_by": type(module).__name__}
        count = getattr(module, "num_classes", None)
        if count is None and not hasattr(module, "classes"):
            count = 1 + max(int(y.max()) for split in _LOADERS for _, y in self._batches(split, 0, 0))
        self.classes = [str(name) for name in getattr(module, "classes", None) or range(count or 0)]

    def _loader(self, split: str) -> Any:
        from lightning.pytorch import LightningDataModule

        name = _LOADERS[split]
        if getattr(type(self.module), name, None) in (
            None,
            getattr(LightningDataModule, name),
        ) and name not in vars(self.module):
            raise ParingError(f"the DataModule needs a {name}, since train, validation and test are kept apart")
        loader = getattr(self.module, name)()
        if not hasattr(loader, "__len__"):
            raise ParingError(f"the DataModule's {name} must have a length")
        if split != "train" and getattr(loader, "drop_last", False):
            raise ParingError(f"the DataModule's {name} has drop_last=True, so some images would not be scored")
        return loader

    def _batches(self, split: str, *position: object) -> Iterator[Batch]:
        seed_everything(split, *position)
        loader = self._loader(split)
        for owner in (loader, getattr(loader, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(derive_seed(split, *position))
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None  # workers that live on would carry their random state along
        batches = iter(loader)
        for index in range(len(loader)):
            seed_everything(split, *position, index)
            batch = next(batches)
            if (
                not isinstance(batch, list | tuple)
                or len(batch) < 2
                or not all(isinstance(t, Tensor) for t in batch[:2])
            ):
                raise ParingError(f"the DataModule's {_LOADERS[split]} must give (inputs, labels) tensors")
            if batch[1].dim() != 1 or batch[1].is_floating_point() or batch[1].min() < 0:
                raise ParingError(f"the labels of the DataModule's {_LOADERS[split]} must be class indices")
            yield batch[0].float(), batch[1].long()

    def batch_count(self, split: str, world: int = 1) -> int:
        return self.counts[split] // world if split == "train" else -(-self.counts[split] // world)

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        for index, batch in enumerate(self._batches("train", seed, epoch)):
            if index % shard.world == shard.rank and start <= index // shard.world < self.batch_count(
                "train", shard.world
            ):
                yield batch

    def evaluation(self, split: str) -> Iterator[Batch]:
        return self._batches(split, 0, 0)
