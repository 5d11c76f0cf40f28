"""Small data that the tests make for themselves."""

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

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
