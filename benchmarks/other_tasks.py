"""A segmenter and a regressor on public data that two PyPI packages hold, from the command line to a verified file.

Finished runs in --out are reused. python benchmarks/other_tasks.py
"""

import argparse
import csv
import json
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from publishing import show

from paring.records.metrics import metric_in

JOBS = {
    "LR-ASPP, brain slices": "task=segmentation model=torchvision model.name=lraspp_mobilenet_v3_large "
    "model.pretrained=false data=folder data.root={out}/scans data.classes=[other,grey,white] data.image_size=128 "
    "data.batch_size=8 baseline.epochs=20 quant=ptq",
    "MiniLM, word valence": "model=hf model.name=sentence-transformers/all-MiniLM-L6-v2 data=table "
    "data.root={out}/valence.csv data.text=word data.label=valence task.metric=mae baseline.epochs=2 quant=ptq",
}


def write_scans(root: Path) -> None:
    """Coronal slices of the ICBM 2009a template, with its likeliest tissue. Slabs of six go to one split."""
    name = "nilearn/datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
    volumes = [nibabel.load(distribution("nilearn").locate_file(name.format(kind))) for kind in ("t1", "gm", "wm")]
    scan, grey, white = (values / values.max() for values in (volume.get_fdata() for volume in volumes))
    tissue = np.argmax([1 - grey - white, grey, white], 0)
    for index in np.flatnonzero(tissue.any((0, 2))):
        split = {2: "val", 5: "test"}.get(index // 6 % 7, "train")
        for part, values in (("images", 255 * scan), ("masks", tissue)):
            (root / split / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.rot90(values[:, index]).astype(np.uint8)).save(root / split / part / f"{index:03}.png")


def write_valence(path: Path) -> None:
    """VADER's lexicon (Hutto and Gilbert, 2014): each word's mean rating by ten people, from -4 to 4."""
    lexicon = distribution("vaderSentiment").locate_file("vaderSentiment/vader_lexicon.txt").read_text("utf-8")
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("word", "valence"), *(line.split("\t")[:2] for line in lexicon.splitlines())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/other_tasks"))
    args, rows = parser.parse_args(), []
    write_scans(args.out / "scans")
    write_valence(args.out / "valence.csv")
    for name, job in JOBS.items():
        if not (file := args.out / name.partition(",")[0] / "summary.json").exists():
            words = [*job.format(out=args.out).split(), "logger=none", "threads=1", f"hydra.run.dir={file.parent}"]
            subprocess.run([sys.executable, "-m", "paring", "train", *words], check=True)
        summary = json.loads(file.read_text())
        metric, dense, exported = metric_in(summary), summary["dense"], summary["exported"]
        scores = [metric.shown(stage["score"]) for stage in (dense, exported)]
        gains = dense["bytes"] / exported["packed_bytes"], dense["latency_ms"] / exported["latency_ms"]
        errors = f"{exported['error']:.2%} of {exported['explained_error']:.2%}"
        rows.append([name, summary["test_images"], metric.heading, *scores, *(f"{gain:.1f}" for gain in gains), errors])
    headings = [
        "Job",
        "Test samples",
        "Metric",
        "Dense",
        "int8",
        "Times smaller",
        "Times faster",
        "Error, of that allowed",
    ]
    show(headings, rows)


if __name__ == "__main__":
    main()
