"""Start-up time and memory of a streamed image folder, at one and at ten times the number of files.

python benchmarks/scale.py
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from publishing import show

from paring.data.batches import ImageData
from paring.data.images.folder_images import read_folder
from paring.data.images.preprocessing import Preprocessing


def write_folder(root: Path, count: int) -> None:
    """Hard links, so that the disk holds each image once."""
    for index in range(count):
        path = root / f"class{index % 100}" / f"{index}.jpg"
        if index < 100:
            path.parent.mkdir()
            Image.fromarray(np.full((32, 32, 3), index, np.uint8)).save(path)
        else:
            os.link(path.with_name(f"{index % 100}.jpg"), path)


def measure(root: Path) -> tuple[float, float, float]:
    before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(2):
        began = time.process_time()
        collection = read_folder(root, Preprocessing(), cache=root / ".cache", memory_mb=0)
        collection.complete_splits(val_share=0.1, test_share=0.1, seed=0)
        data = ImageData(collection, batch_size=128)
        seconds.append(time.process_time() - began)
    for _ in itertools.islice(data.training(0, 0), 20):
        pass
    return *seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=60_000)
    args, rows = parser.parse_args(), []
    for count in (args.files, 10 * args.files):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            write_folder(Path(folder), count)
            first, again, memory = fresh.apply(measure, (Path(folder),))
        rows.append([f"{count:,}", f"{first:.1f}", f"{again:.1f}", f"{memory:.0f}", f"{count * 3072 / 2**20:,.0f}"])
    headings = ["Files", "First start, CPU s", "Later starts, CPU s", "Added memory, MB", "Decoded size, MB"]
    show(headings, rows)


if __name__ == "__main__":
    main()
