import gzip
import hashlib
import pickle
import struct
from urllib.error import URLError

import numpy as np
import pytest
import torch
from torchvision import datasets

from paring import ParingError
from paring.data.images.builtin import read_builtin
from paring.data.images.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 255, (20, 32, 32, 3), np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


def test_fashion_mini_is_balanced(tmp_path):
    collection = read_builtin("fashion_mini", tmp_path, Preprocessing())
    counts = {name: collection.labels[indices].bincount().tolist() for name, indices in collection.splits.items()}
    assert counts == {"train": [1000] * 10, "test": [200] * 10} and collection.preprocessing.shape == (
        1,
        28,
        28,
    )


@pytest.mark.parametrize(("kind", "folder", "zipped"), [("fashion_mnist", ".", True), ("mnist", "MNIST/raw", False)])
def test_idx_files_as_debian_and_torchvision_keep_them(tmp_path, kind, folder, zipped):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        for part, array in (("images-idx3", PIXELS[:, :28, :28, 0]), ("labels-idx1", LABELS)):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            name = f"{prefix}-{part}-ubyte" + ".gz" * zipped
            (tmp_path / folder / name).write_bytes(gzip.compress(content) if zipped else content)
    collection = read_builtin(kind, tmp_path, Preprocessing(), download=False)
    assert np.array_equal(collection.load(collection.splits["test"]), PIXELS[:, :28, :28, :1])
    assert collection.labels.tolist() == LABELS.tolist() * 2
    assert read_builtin(kind, tmp_path, Preprocessing((40, 40), 3), download=False).load(torch.arange(2)).shape == (
        2,
        40,
        40,
        3,
    )


@pytest.mark.parametrize("kind", ["cifar10", "cifar100"])
def test_cifar_through_torchvision(tmp_path, monkeypatch, kind):
    make = getattr(datasets, kind.upper())
    (folder := tmp_path / make.base_folder).mkdir()

    def stored(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((folder / name).read_bytes()).hexdigest()]

    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(20, -1), "labels": LABELS.tolist()}
    monkeypatch.setattr(make, "train_list", [stored("train", batch)])
    monkeypatch.setattr(make, "test_list", [stored("test", batch)])
    monkeypatch.setattr(
        make,
        "meta",
        {"filename": "meta", "key": "names", "md5": stored("meta", {"names": list("abcdefghij")})[1]},
    )
    collection = read_builtin(kind, folder, Preprocessing(), download=False)
    assert np.array_equal(collection.load(collection.splits["test"]), PIXELS) and collection.classes[2] == "c"


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def offline(self):
        raise URLError("no route")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    with pytest.raises(ParingError, match=r"no route.*data\.root.*fashion_mini"):
        read_builtin("cifar10", tmp_path, Preprocessing())
