"""Reading boxes in the YOLO layout.

A YAML file, called the description here, names the classes and says which images there are. The path of each image's
label file follows from the image's own path: images/train/a.jpg has its boxes in labels/train/a.txt.

A line such as `3 0.5 0.5 0.2 0.1` in that file is a box of class 3. Its centre, width and height follow the class, as
shares of the image's sides.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from paring.data.images.folders import split_named_within
from paring.errors import ParingError, name_some
from paring.system.files import PlainData, read_mapping, read_text
from paring.tasks.detection.annotated import Annotations, Box, Splits, nonblank_lines

_NAME_FILES = ("obj.names", "classes.txt", "_darknet.labels")
_USUAL_DESCRIPTIONS = ("data.yaml", "data.yml", "dataset.yaml")
_RESULTS_FOLDER = "runs"  # where Ultralytics saves its predictions and plots
_MOST_CLASSES = 100_000
_LARGEST_SHARE = 2  # a coordinate above this cannot be a share of the image's side


def is_description(path: Path) -> bool:
    """Return whether this is the YAML file of a YOLO data set.

    A model's YAML file also has the key `nc`, the number of classes, but it names no splits.
    """
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    keys = set(re.findall(r"^(\w+)\s*:", read_text(path), re.MULTILINE))
    has_classes = "names" in keys or "nc" in keys
    has_splits = "train" in keys or "val" in keys
    return path.name.lower() in _USUAL_DESCRIPTIONS or (has_classes and has_splits)


def _is_name_file(path: Path) -> bool:
    """Return whether this is a plain list of the classes' names."""
    return path.name.lower() in _NAME_FILES


class YoloAnnotations(Annotations):
    """Reads the YOLO layout. A split in which no image has labels is left out."""

    path: Path
    """The file that names the classes: the description, or a plain list of names."""
    described: PlainData
    """The content of the description, which is empty for a plain list of names."""

    def read(self) -> None:
        """Fill in each image's `boxes` and `splits`. Both stay empty if the folder has no YOLO labels."""
        # `self.images` lists the folder's images under their stem in lower case. Saved results are dropped from it.
        in_data_set = {stem: list(filter(self._is_in_data_set, paths)) for stem, paths in self.images.items()}
        self.images = {stem: paths for stem, paths in in_data_set.items() if paths}
        # A text file that has the stem of an image may hold its labels.
        text_files = [
            text for text in self.files(".txt") if text.stem.lower() in self.images and self._is_in_data_set(text)
        ]
        path = self._description()
        if path is None:
            if text_files:
                raise ParingError(
                    f"{self.root} has YOLO labels, but no data.yaml, nor any of {name_some(_NAME_FILES)}, to name "
                    "their classes"
                )
            return
        self.path = path
        self.described = {} if _is_name_file(path) else read_mapping(path)
        label_files = self._label_files([text for text in text_files if text != path])
        if not label_files:
            return
        splits = self._declared_splits() or self._splits_by_name()
        labelled_splits = {split for image, split in splits.items() if image in label_files}
        if not labelled_splits:
            raise ParingError(
                f"none of the images that {path} names has a label file, though others in {self.root} have"
            )
        names = self._names()
        self.declared = [names[number] for number in sorted(names)]  # the names of the classes, in order
        for image, split in splits.items():
            if split in labelled_splits:
                self.splits[image] = split
                self.boxes[image] = list(self._boxes_in(label_files[image], names)) if image in label_files else []

    def _is_in_data_set(self, path: Path) -> bool:
        """Return whether a file is part of the data set, and not one of the results that Ultralytics has saved."""
        return _RESULTS_FOLDER not in path.relative_to(self.root).parts

    def _description(self) -> Path | None:
        """Return the file that names the classes, or None if there is none.

        The file nearest to the root wins. At equal depth a YAML file wins over a plain list of names, and a usual file
        name over any other.
        """

        def rank(path: Path) -> tuple[int, bool, bool]:  # the lowest wins, and False sorts before True
            return len(path.parts), _is_name_file(path), path.name.lower() not in _USUAL_DESCRIPTIONS

        files = filter(self._is_in_data_set, self.files(".yaml", ".yml", *_NAME_FILES))
        ranked = sorted((path for path in files if _is_name_file(path) or is_description(path)), key=rank)
        if len(ranked) > 1:
            best, second = ranked[:2]
            # A tie is an error only between YAML files with unusual names. Otherwise the first file found wins.
            if rank(best) == rank(second) and best.name.lower() not in _NAME_FILES + _USUAL_DESCRIPTIONS:
                raise ParingError(f"both {best} and {second} describe a data set; name the one to use data.yaml")
        return next(iter(ranked), None)

    def _names(self) -> dict[int, str]:
        """Return each class's name by its number."""
        if _is_name_file(self.path):
            return dict(enumerate(nonblank_lines(self.path)))
        if names := self.described.get("names"):
            numbered = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(number): str(name) for number, name in numbered}
        count = int(self.described.get("nc") or 0)
        if not 0 < count <= _MOST_CLASSES:
            raise ParingError(
                f"{self.path} needs `names`, or else `nc` with a number of classes up to {_MOST_CLASSES:,}"
            )
        return {number: f"class_{number}" for number in range(count)}

    def _located(self, place: str) -> Path | None:
        """Return the folder or file that the description means by `place`, or None if there is none.

        `place` is relative to the description's key `path`. Both may have been written on another machine, so leading
        folders are dropped one by one until the rest exists here. So C:/work/pets/images/val may give images/val.
        """
        # A Windows path splits at both kinds of slash. Its drive or root is the only part that ends in a backslash.
        whole = PureWindowsPath(str(self.described.get("path") or ""), place)
        parts = [part for part in whole.parts if part != ".." and not part.endswith("\\")]
        place_names_a_split = any(map(split_named_within, PureWindowsPath(place).parts[-2:]))
        for start in range(len(parts)):
            for folder in (self.path.parent, self.root):
                candidate = folder.joinpath(*parts[start:])
                # A bare `images` folder may hold every split. So if `place` names a split, the candidate must too.
                if candidate.exists() and (self.split_in(candidate) or not place_names_a_split):
                    return candidate
        return None if parts else self.path.parent  # a place such as "." means the description's own folder

    def _declared_splits(self) -> Splits:
        """Return the split of each image that the description names, or nothing if it gives no place for any split.

        An image that is named for several splits goes only to the first of train, val and test.
        """
        # A split's key, such as `val` or `valid`, gives one place or a list: folders, or files that list images.
        places = [
            (split, place)
            for split in ("train", "val", "test")
            for key, value in self.described.items()
            if value and split_named_within(key) == split
            for place in (value if isinstance(value, list) else [value])
        ]
        splits: Splits = {}
        for split, place in places:
            located = self._located(str(place))
            if located is None:
                self.notes.append(f"{self.path.name} gives {place} for {split}, which is not in {self.root}.")
                continue
            if located.is_file():
                members = list(self.listed_splits({located: split}))
            else:
                members = [image for image in self.all_images() if image.is_relative_to(located)]
            for image in members:
                splits.setdefault(image, split)
            if shared := sum(splits[image] != split for image in members):
                self.notes.append(
                    f"{shared:,} images that {self.path.name} gives for {split} stay in an earlier split alone."
                )
        if places and not splits:
            raise ParingError(
                f"none of the images that {self.path} names is in {self.root}; correct its `train` and `val`"
            )
        return splits

    def _splits_by_name(self) -> Splits:
        """Return every image's split, from lists such as train.txt beside the classes' names, or else by its folder."""
        lists = {}  # the split of each file that lists images
        for text in self.files(".txt"):
            split = split_named_within(text.stem)
            if split and text.parent == self.path.parent and text.stem.lower() not in self.images:
                lists[text] = split
        return self.splits_by_folder(self.all_images()) | self.listed_splits(lists)

    def _label_files(self, texts: list[Path]) -> dict[Path, Path]:
        """Return each image's label file, chosen from the text files `texts`.

        For images/a.jpg, that file is labels/a.txt, or else images/a.txt. Of several `images` folders in a path, the
        last is replaced. Only if no image has its file in either place are the files matched by name, each with the
        image of that name whose path is most like its own.
        """
        by_place = {text.as_posix().lower(): text for text in texts}
        labels: dict[Path, Path] = {}
        for image in self.all_images():
            beside = image.with_suffix(".txt").as_posix().lower()
            under_labels = "/labels/".join(beside.rsplit("/images/", 1))
            if text := by_place.get(under_labels) or by_place.get(beside):
                labels[image] = text
        if labels:
            return labels
        for text in by_place.values():
            owner = self.nearest(self.images[text.stem.lower()], text)
            # `setdefault` assigns the file, or else returns the one that the image already has.
            if owner and labels.setdefault(owner, text) != text:
                raise ParingError(f"both {labels[owner]} and {text} may be the labels of {owner}; remove one")
        return labels

    def _boxes_in(self, file: Path, names: dict[int, str]) -> Iterator[Box]:
        """Yield the box, or the polygon's bounds, on each line of a label file."""
        for line in nonblank_lines(file):
            # Commas separate the values in "3,0.5,0.5" and in "3, 0.5, 0.5", but are decimal commas in "3 0,5 0,5".
            separated_by_commas = " " not in line or ", " in line
            number, *values = map(float, line.replace(",", " " if separated_by_commas else ".").split())
            if number not in names or len(values) < 4 or max(values) > _LARGEST_SHARE:
                raise ParingError(
                    f"{file} has the line {line[:60]!r}; one needs a class of {self.path.name}, and shares from 0 to 1"
                )
            # A polygon has at least three points, which is six values. A box with keypoints is as long, but then the
            # description has the key `kpt_shape`.
            if len(values) > 5 and "kpt_shape" not in self.described:
                xs = values[::2]
                ys = values[1::2]
                corners = min(xs), min(ys), max(xs), max(ys)
            else:
                x, y, width, height = values[:4]
                corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            yield Box(names[int(number)], corners)
