"""Reading boxes in the YOLO layout."""

from pathlib import Path, PureWindowsPath

from paring.data.images.folders import split_named_within
from paring.errors import ParingError
from paring.files import read_lines, read_mapping
from paring.tasks.detection.annotated import Annotations, Box, files_in, listed_splits, nearest, split_in

NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "obj.names", "classes.txt", "_darknet.labels")


def read_yolo(root: Path, images: dict[str, list[Path]], found: Annotations) -> None:
    if (
        path := min(
            (p for p in files_in(root, *NAME_FILES) if p.name.lower() in NAME_FILES),
            key=lambda p: (len(p.parts), NAME_FILES.index(p.name.lower())),
            default=None,
        )
    ) is None:
        return
    described = read_mapping(path) if path.suffix.lower() in (".yaml", ".yml") else {}
    listed = described.get("names") if described else [line.strip() for line in read_lines(path) if line.strip()]
    names = {int(n): str(name) for n, name in (listed.items() if isinstance(listed, dict) else enumerate(listed or ()))}
    texts = [text for text in files_in(root, ".txt") if text.stem.lower() in images and text != path]
    labels = {nearest(images[text.stem.lower()], text, root): text for text in texts}
    if not labels:
        return
    places = {  # whose paths may be of another machine, so only their ends count
        PureWindowsPath(str(place)).parts[-2:]: split
        for key, value in described.items()
        if (split := split_named_within(str(key))) and value
        for place in (value if isinstance(value, list) else [value])
    }
    lists = {
        p: s
        for p in files_in(root, ".txt")
        if p not in texts and p.parent == path.parent and (s := split_named_within(p.stem))
    }
    found.declared, in_lists = [names[number] for number in sorted(names)], listed_splits(lists, images, root)
    for image in (image for same in images.values() for image in same):
        named = next((split for end, split in reversed(places.items()) if image.parent.parts[-len(end) :] == end), None)
        found.boxes[image], found.splits[image] = (
            [],
            in_lists.get(image) or split_in(image.parent, root) or named or "train",
        )
        for line in filter(str.strip, read_lines(labels[image]) if image in labels else ()):
            number, *values = map(
                float, line.replace(",", " " if " " not in line.strip() or ", " in line else ".").split()
            )
            if number not in names or len(values) < 4 or max(values) > 2:
                raise ParingError(
                    f"{labels[image]} has the line {line.strip()[:60]!r}; "
                    f"one needs a class of {path.name}, and shares from 0 to 1"
                )
            x, y, width, height = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            if len(values) > 5 and "kpt_shape" not in described:  # a polygon
                corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            found.boxes[image].append(Box(names[int(number)], corners))
