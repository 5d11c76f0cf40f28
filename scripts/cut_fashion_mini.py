"""Cut the shipped `fashion_mini` set: the first 1,000 training and 200 test images of each class.

apt-get install dataset-fashion-mnist
python scripts/cut_fashion_mini.py /usr/share/datasets/fashion-mnist
"""

import sys
from pathlib import Path

import numpy as np

from paring.data.images.builtin import FASHION_MINI, read_idx_split


def main(root: Path) -> None:
    arrays = {}
    for split, prefix, count in (("train", "train", 1000), ("test", "t10k", 200)):
        images, labels = read_idx_split(root, prefix)
        kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)]))
        arrays.update({f"{split}_images": images[kept], f"{split}_labels": labels[kept]})
    np.savez_compressed(FASHION_MINI, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
