"""Loading the image data sets that Paring knows by name: the two MNISTs, the two CIFARs, and `fashion_mini`.

`fashion_mini` is a small part of Fashion-MNIST that ships with Paring.
"""

import gzip
import hashlib
import math
import socket
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from paring.data.images.collection import Collection
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.errors import ParingError

FASHION_MINI = Path(__file__).parent / "fashion_mini" / "fashion_mini.npz"
_GARMENTS = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
_TORCHVISION = {
    "fashion_mnist": "FashionMNIST",
    "mnist": "MNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
# The classes of the data sets that come as files in MNIST's IDX format.
_IDX_CLASSES = {"fashion_mnist": _GARMENTS, "mnist": list("0123456789")}
_DOWNLOAD_TIMEOUT = 30  # seconds
Arrays = tuple[Pixels, Pixels]
"""The images and the labels of a split."""


def _read_idx(stem: Path) -> Pixels:
    """Return the array in a file of MNIST's IDX format, which may have `.gz` after its name."""
    path = stem if stem.is_file() else stem.with_name(f"{stem.name}.gz")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        # The fourth byte is the number of axes. Each axis's size follows in 4 bytes, and then come the values.
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise ParingError(f"cannot read {path} as an IDX file: {error}") from error


def read_idx_split(folder: Path, prefix: str) -> Arrays:
    """Return the images and the labels in the IDX files whose names start with `prefix`, such as "train"."""
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte")
    labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte")
    if len(images) != len(labels):
        raise ParingError(f"{folder} has {len(images)} {prefix} images, but {len(labels)} labels")
    return images, labels


def _from_torchvision(kind: str, root: Path, download: bool) -> tuple[list[str], list[Arrays]]:
    """Return the classes of one of torchvision's data sets, and its train and test splits."""
    from torchvision import datasets

    dataset_class = getattr(datasets, _TORCHVISION[kind])
    # torchvision appends the data set's own folder to the root.
    if root.name == getattr(dataset_class, "base_folder", dataset_class.__name__):
        root = root.parent
    callers_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)  # torchvision's download takes no timeout of its own
    try:
        splits = [dataset_class(root, train=train, download=download) for train in (True, False)]
    except (RuntimeError, OSError) as error:
        why = f"the download failed ({str(error).splitlines()[-1]})" if download else "data.download is false"
        raise ParingError(
            f"{kind} is not under data.root={root}, and {why}. Without a network, copy the data set's files "
            "there, point data.root at a copy, or use data=fashion_mini, which is built in."
        ) from error
    finally:
        socket.setdefaulttimeout(callers_timeout)
    classes = _IDX_CLASSES.get(kind, splits[0].classes)
    return classes, [(np.asarray(split.data), np.asarray(split.targets)) for split in splits]


def read_builtin(
    kind: str, root: Path, wanted: Preprocessing, *, download: bool = True, memory_mb: float = 2048
) -> Collection:
    """Return the built-in data set named `kind`, at the size that the `wanted` preprocessing asks for.

    If the images must be resized, the resized ones are kept in memory only if they fit in `memory_mb`. Otherwise each
    is resized whenever it is read.
    """
    if kind == "fashion_mini":
        with np.load(FASHION_MINI) as archive:
            splits = [(archive[f"{split}_images"], archive[f"{split}_labels"]) for split in ("train", "test")]
        classes = _GARMENTS
    elif kind in _IDX_CLASSES and any(root.glob("train-images-idx3-ubyte*")):
        splits = [read_idx_split(root, prefix) for prefix in ("train", "t10k")]  # t10k is the test split
        classes = _IDX_CLASSES[kind]
    else:
        classes, splits = _from_torchvision(kind, root, download)
    (train_images, train_labels), (test_images, test_labels) = splits
    images = np.ascontiguousarray(np.concatenate([train_images, test_images]))
    labels = np.concatenate([train_labels, test_labels])
    channels = 1 if images.ndim == 3 else 3  # grey images are [N, H, W], with no axis for channels
    native_size = images.shape[1:3]
    preprocessing = wanted.resolved(native_size, channels)  # fills in what `wanted` leaves open
    all_indices = torch.arange(len(labels))
    train, test = all_indices.tensor_split([len(train_images)])

    def read_one(index: int) -> Pixels:
        return preprocessing.fit(Image.fromarray(images[index]))

    collection = Collection(
        classes,
        torch.from_numpy(labels).long(),
        {"train": train, "test": test},
        preprocessing,
        hashlib.sha256(images.data).hexdigest(),
        images=read_one,  # replaced below by a tensor of all the images, if that fits in memory
    )
    # `stored` is the height and width to which images are scaled. Images that have that size already are used as is.
    if preprocessing.stored == native_size and preprocessing.channels == channels:
        collection.images = torch.from_numpy(images).reshape(-1, *native_size, channels)
    elif len(images) * math.prod(preprocessing.stored) * preprocessing.shape[0] <= memory_mb * 2**20:
        # At one byte for each channel of each pixel, all the resized images fit in memory.
        collection.images = collection.load(all_indices)
    return collection
