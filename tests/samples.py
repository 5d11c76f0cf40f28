"""Small data that the tests make for themselves."""

import json
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

CLASSES = ("blue", "green", "red")


def write_class_folder(root, counts, size=8):
    """Noisy images, each tinted with the colour that names its class."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for channel, name in zip((2, 1, 0), CLASSES, strict=True):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(0, 190, (size, size, 3))
                pixels[..., channel] += 65
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


class Signals(Dataset):
    def __init__(self, count, noisy):
        self.labels, self.noisy = torch.arange(count) % 3, noisy
        self.signals = torch.randn(count, 4, 12, generator=torch.Generator().manual_seed(count))
        self.signals[torch.arange(count), self.labels] += 2

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = 0.1 * (torch.randn(4, 12) + np.random.rand()) if self.noisy else 0
        return self.signals[index] + noise, self.labels[index]


class SignalModule(LightningDataModule):
    def __init__(self, batch_size=8, token=None):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(Signals(48, True), self.batch_size, sampler=WeightedRandomSampler(torch.ones(48), 48))

    def val_dataloader(self):
        return DataLoader(Signals(21, False), self.batch_size)

    def test_dataloader(self):
        return DataLoader(Signals(30, False), self.batch_size)


class Labelled(LightningDataModule):
    """Its training set ends in a batch of one. `labels` is a file of corrections, as {sample: label}."""

    def __init__(self, first=0, num_classes=None, labels=None, drop_last=False):
        super().__init__()
        self.num_classes, self.drop_last = num_classes, drop_last
        self.sets = [Signals(count, False) for count in (33, 21, 30)]
        for part in self.sets:
            part.labels = part.labels + first
        for index, label in (json.loads(Path(labels).read_text()) if labels else {}).items():
            self.sets[0].labels[int(index)] = label

    def train_dataloader(self):
        return DataLoader(self.sets[0], 8, drop_last=self.drop_last)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 8)

    def test_dataloader(self):
        return DataLoader(self.sets[2], 8)


class Keyed(Labelled):
    """Batches are dicts, with a mask beside the signal."""

    def __init__(self):
        super().__init__()
        rows = [
            [
                {"signal": x.T, "mask": torch.arange(12) < 11, "labels": y}
                for x, y in map(part.__getitem__, range(len(part)))
            ]
            for part in self.sets
        ]
        self.sets = rows


class Numbers:
    """Six numbers, and a smooth function of them."""

    def __init__(self, held_out=100):
        self.held_out = held_out

    def _loader(self, seed, count):
        x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(x, x[:, 0] + x[:, 1].abs() - 0.5 * x[:, 2]), 32, shuffle=not seed)

    def train_dataloader(self):
        return self._loader(0, 256)

    def val_dataloader(self):
        return self._loader(1, self.held_out)

    def test_dataloader(self):
        return self._loader(2, self.held_out)


class Connected(SignalModule):
    """Takes whatever settings a connection might need."""

    def __init__(self, **settings):
        super().__init__()
