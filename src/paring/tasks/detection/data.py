"""Images with their boxes, which are kept as shares of the sides of the model's input."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paring.config.schema import DataConfig
from paring.data.batches import Batch, ImageData
from paring.data.feeding import reading_threads
from paring.data.images.collection import Collection, mapped
from paring.data.images.decoding import image_size
from paring.data.images.folder_images import require_readable
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.data.repeats import mark_of
from paring.data.splits import shares_in
from paring.errors import ParingError
from paring.graph.trees import Targets
from paring.system.progress import Progress
from paring.system.seeding import generator_for
from paring.tasks.detection.annotated import Annotations

Truth = dict[str, Tensor]
"""One image's `boxes` as shares, their `labels`, `kinds` and `fills`, and its original `size` as (width, height)."""
_ZOOM, _LEAST_LEFT = 1.3, 0.3  # the most that training zooms in or out, and the share of a box that must stay in view


def _augmented(
    pixels: Tensor, truths: list[Truth], generator: torch.Generator, *, flip: bool
) -> tuple[Tensor, list[Truth]]:
    """Zoom and shift each image at random, and mirror half of them if `flip`."""
    zoom, *shifts, mirror = torch.rand(4, len(pixels), generator=generator)
    scale = (_ZOOM ** (2 * zoom - 1))[:, None].repeat(1, 2)
    shift = (2 * torch.stack(shifts, 1) - 1) * (1 - scale).abs()
    scale[:, 0] *= torch.where((mirror < 0.5) & flip, -1, 1)
    images = pixels.permute(0, 3, 1, 2).float()
    grid = F.affine_grid(torch.cat([scale.diag_embed(), shift[..., None]], 2), list(images.shape), align_corners=False)
    moved = []
    for truth, own_scale, own_shift in zip(truths, scale, shift, strict=True):
        corners = (((2 * truth["boxes"].reshape(-1, 2, 2) - 1 - own_shift) / own_scale + 1) / 2).sort(1).values
        whole, seen = (part.diff(dim=1).prod(2)[:, 0] for part in (corners, corners.clamp(0, 1)))
        kept = seen > _LEAST_LEFT * whole
        moved.append(
            truth
            | {key: truth[key][kept] for key in ("labels", "kinds", "fills")}
            | {"boxes": corners.clamp(0, 1).flatten(1)[kept]}
        )
    return F.grid_sample(images, grid, align_corners=False).round().byte().permute(0, 2, 3, 1).contiguous(), moved


class BoxData(ImageData):
    augments_on_device = False

    def __init__(
        self,
        found: Annotations,
        classes: Sequence[str],
        steps: Preprocessing,
        settings: DataConfig,
        progress: Progress,
    ) -> None:
        if settings.transforms or settings.skip_unreadable:
            raise ParingError("data.transforms and data.skip_unreadable are not for images with boxes")
        paths = sorted(found.splits, key=lambda path: (path.stem, path))
        require_readable(list(map(str, paths)), skip=False)
        numbers, self.truths = {name.casefold(): n for n, name in reversed(list(enumerate(classes)))}, list[Truth]()
        for path, boxes in ((path, found.boxes.get(path, [])) for path in paths):
            truth = {
                "boxes": torch.tensor([box.corners for box in boxes]).reshape(-1, 4),
                "labels": torch.tensor([numbers[box.name.casefold()] for box in boxes], dtype=torch.long),
                "kinds": torch.tensor([box.kind for box in boxes], dtype=torch.long),
            }
            truth["size"] = size = torch.tensor(image_size(str(path))[::-1])
            if steps.crop_mode == "corner":  # the padding counts as part of the image
                input_size = torch.tensor(steps.stored[::-1])
                truth["size"] = input_size * (size / input_size).max()
                truth["boxes"] *= (size / truth["size"]).repeat(2)
            self.truths.append(truth | {"fills": torch.tensor([box.fill for box in boxes])})

        def read(index: int) -> Pixels:
            try:
                return steps.read(str(paths[index]))
            except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
                raise ParingError(f"cannot use {paths[index]}: {error}") from error

        shape, digest, marks = (*steps.stored, steps.shape[0]), hashlib.sha256(), []
        held = np.empty(
            (len(paths) if len(paths) * math.prod(shape) <= settings.memory_mb * 2**20 else 0, *shape), np.uint8
        )
        for index, pixels in enumerate(mapped(read, range(len(paths)), reading_threads(settings.workers))):
            held[index : index + 1] = pixels
            marks.append(mark_of(pixels.tobytes()))
            known_by = [self.truths[index][key].tolist() for key in ("boxes", "labels", "kinds", "size")]
            digest.update(repr((marks[-1], known_by)).encode())
            progress("Reading images", index + 1, len(paths))
        names = [found.splits[path] for path in paths]
        splits = {name: torch.tensor([i for i, own in enumerate(names) if own == name]) for name in set(names)}
        if "train" not in splits:
            if len(splits) > 1:
                raise ParingError(f"the folder has {' and '.join(sorted(splits))} images, but none for training")
            splits = {"train": splits.popitem()[1]}
        strata, images = torch.zeros(len(paths), dtype=torch.long), torch.from_numpy(held) if len(held) else read
        collection = Collection(
            list(classes), strata, splits, steps, digest.hexdigest(), images, found.notes, np.array(marks)
        )
        collection.complete_splits(**shares_in(settings))
        super().__init__(collection, **{key: settings[key] for key in ("batch_size", "pad", "flip", "workers")})
        self.sizes = {name: len(splits[name]) for name in self.class_counts}
        for name in self.sizes:
            labels = torch.cat([self.truths[index]["labels"] for index in splits[name].tolist()])
            self.class_counts[name] = labels.bincount(minlength=len(classes)).tolist()
        self.labels, self.task = "boxes", {"unlabelled": not found.boxes}
        if steps.crop_mode == "corner":
            self.task = {**self.task, "padded": True}
        self.unlabelled = {} if found.boxes else self.sizes

    @property
    def has_fixed_shapes(self) -> bool:
        return False  # each image has its own number of boxes

    def _stored_batch(self, indices: Tensor, *position: object) -> Batch:
        pixels, truths = self.collection.load(indices), [self.truths[index] for index in indices.tolist()]
        if self.pad != 0:
            pixels, truths = _augmented(pixels, truths, generator_for(*position), flip=self.flip)
        return pixels, Targets({"truths": truths}, len(truths))

    def evaluation(self, split: str) -> Iterator[Batch]:
        def load(indices: Tensor) -> Batch:
            truths = [self.truths[index] for index in indices.tolist()]
            return self.collection.preprocessing.plain(self.collection.load(indices)), Targets(
                {"truths": truths}, len(truths)
            )

        return mapped(load, self.collection.splits[split].split(self.batch_size), self.workers)
