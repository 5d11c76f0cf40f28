"""Scenes of coloured rectangles in each layout of boxes, and a small detector that learns them."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn

NAMES, WIDTH, HEIGHT, CELL = ("green", "red"), 80, 64, 16


def scenes(counts=(("train", 48), ("valid", 12), ("test", 12))):
    """Yield a split, a name, an image, and its boxes as (class, left, top, right, bottom). Every sixth has none."""
    random = np.random.default_rng(0)
    for split, count in counts:
        for index in range(count):
            image, boxes = Image.fromarray(random.integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8)), []
            for half in range(0 if index % 6 == 5 else 1 + index % 2):
                left, top, kind = 40 * half + int(random.integers(12)), int(random.integers(34)), random.integers(2)
                boxes.append((NAMES[kind], left, top, left + int(random.integers(20, 28)), top + 24))
                ImageDraw.Draw(image).rectangle(boxes[-1][1:], fill=("lime", "red")[kind])
            yield split, f"{split[:2]}{index:02}", image, boxes


def _saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def _written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_coco(root, found, tool="roboflow"):
    """Its ids have gaps, and are not in the order of the names."""
    ids, files = {"red": 3, "green": 7}, {}
    categories = [{"id": n, "name": name, "supercategory": "things"} for name, n in ids.items()]
    categories += [{"id": 0, "name": "things", "supercategory": "none"}] * (tool == "roboflow")
    for number, (split, name, image, boxes) in enumerate(found):
        folder, file = (split, f"{split}/_annotations.coco.json")
        if tool == "cvat":
            folder, file = f"images/{split}", f"annotations/instances_{split}.json"
        _saved(image, root / folder / f"{name}.png")
        content = files.setdefault(file, {"categories": categories, "images": [], "annotations": []})
        content["images"].append({"id": 5 * number, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT})
        for kind, left, top, right, bottom, *crowd in boxes:
            entry = {"image_id": 5 * number, "category_id": ids[kind], "iscrowd": len(crowd)}
            content["annotations"].append(entry | {"bbox": [left, top, right - left, bottom - top]})
    for file, content in files.items():
        _written(root / file, json.dumps(content))
    return root


def write_yolo(root, found, tool="roboflow"):
    for split, name, image, boxes in found:
        place = f"{split}/{{}}" if tool == "roboflow" else f"{{}}/{split}"
        _saved(image, root / place.format("images") / f"{name}.png")
        lines = [
            f"{1 - NAMES.index(kind)} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} {(d - b) / HEIGHT}"
            for kind, a, b, c, d in boxes
        ]
        if lines or tool == "roboflow":
            _written(root / place.format("labels") / f"{name}.txt", "\r\n".join(lines))
    names = "['red', 'green']" if tool == "roboflow" else "{0: red, 1: green}"
    place = "../{}/images" if tool == "roboflow" else "images/{}"
    splits = "".join(
        f"{split.replace('valid', 'val')}: {place.format(split)}\n" for split in ("train", "valid", "test")
    )
    _written(root / "data.yaml", f"{splits}names: {names}\n")
    return root


def write_voc(root, found, tool="roboflow"):
    lists = {}
    for split, name, image, boxes in found:
        folders = (split, split) if tool == "roboflow" else ("JPEGImages", "Annotations")
        _saved(image, root / folders[0] / f"{name}.png")
        objects = "".join(
            f"<object><name>{kind}</name><difficult>{len(hard)}</difficult><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
            f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
            for kind, a, b, c, d, *hard in boxes
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        _written(root / folders[1] / f"{name}.xml", f"<annotation>{size}{objects}</annotation>")
        lists.setdefault(split.replace("valid", "val"), []).append(name)
    for split, names in lists.items() if tool != "roboflow" else ():
        _written(root / "ImageSets" / "Main" / f"{split}.txt", "\n".join(names))
    return root


class Grid(nn.Module):
    """For each cell of 16 pixels, four box values and two class logits."""

    def __init__(self):
        super().__init__()
        steps = zip((3, 16, 16, 32), (16, 16, 32, 32), strict=True)
        blocks = [(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in steps]
        self.body, self.head = nn.Sequential(*(layer for block in blocks for layer in block)), nn.Conv2d(32, 6, 3, 1, 1)

    def forward(self, x):
        return self.head(self.body(x))


def decode(raw):
    cells = torch.cartesian_prod(torch.arange(raw.shape[2]), torch.arange(raw.shape[3])).flip(1)
    raw = raw.flatten(2).mT
    centres, halves = (cells + 0.5 + raw[..., :2].tanh()) * CELL, raw[..., 2:4].sigmoid() * 20
    return torch.cat([centres - halves, centres + halves], 2), raw[..., 4:].sigmoid()


def loss(raw, targets):
    boxes, scores = decode(raw)
    wanted, total = torch.zeros_like(scores), 0
    for row, target in enumerate(targets):
        cells = ((target["boxes"][:, :2] + target["boxes"][:, 2:]) / (2 * CELL)).long().clamp(max=3)
        places = cells[:, 1] * raw.shape[3] + cells[:, 0]
        wanted[row, places, target["labels"]] = 1
        total = total + (boxes[row, places] - target["boxes"]).abs().sum() / CELL
    return (total + F.binary_cross_entropy(scores, wanted, reduction="sum")) / len(targets)
