"""An exported file on its own: opened with the classes and the preprocessing that it carries, and given inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, tee
from pathlib import Path
from typing import Any, cast

import torch

from paring.data.batches import Batch
from paring.data.images.folder_images import batches_of, unreadable
from paring.data.images.folders import plain_name
from paring.data.images.preprocessing import Preprocessing
from paring.data.tables.tokens import Encoder
from paring.errors import ParingError, name_some
from paring.run.inference.inputs import array_inputs, text_inputs
from paring.run.storage.folder import RunFolder
from paring.scoring.scorer import Scorer, evaluate
from paring.system.files import read_mapping
from paring.targets.choice import TARGETS, metadata_in
from paring.tasks import part_of
from paring.tasks.choice import build_task

_BATCH, _WORKERS = 16, 2


def file_of(path: Path) -> Path:
    """`path` itself, or the file that the run in this folder says to ship."""
    if not path.is_dir():
        return path
    run = RunFolder(path)
    named = read_mapping(run.summary).get("file", {}).get("name") if run.summary.is_file() else None
    for name in filter(None, (named, *(target.supports.file_name for target in TARGETS.values()))):
        if (file := path / Path(name).name).is_file():
            return file
    if run.record_file.is_file() and not run.summary.is_file():
        raise ParingError(f"the run in {path} has not written its file; finish it with paring train resume={path}")
    raise ParingError(f"{path} holds no model.onnx; give a finished run's folder, or an exported file")


def _task_in(settings: Mapping[str, Any], classes: Sequence[str]) -> Scorer:
    """A file never supplies code, so a user's own task gives plain outputs."""
    if settings["kind"] != "custom":
        return build_task(settings, classes)
    from paring.tasks.custom.task import CustomTask

    return CustomTask(torch.dist)


class ShippedFile:
    """`classes` give its outputs other names. Images that cannot be read are passed over, and kept in `problems`."""

    def __init__(self, run_or_file: Path, *, classes: Sequence[str] | None = None, threads: int | None = None) -> None:
        self.path = file_of(run_or_file)
        metadata = metadata_in(self.path)
        described, own = metadata.get("preprocessing"), metadata.get("classes")
        if not isinstance(described, dict) or not isinstance(own, list):
            raise ParingError(
                f"{self.path} does not say how to prepare an image, or what its classes are. "
                "The file of a run does; one from paring.export_onnx has only the metadata that you gave it."
            )
        if "sequence_length" in described:
            raise ParingError(f"{self.path} gives a language model's logits; load it with torch.export.load")
        if classes is not None and len(classes) != len(own):
            raise ParingError(f"data.classes has {len(classes)} names, but {self.path} has {len(own)} classes")
        if (target := str(metadata.get("target", "cpu"))) not in TARGETS:
            raise ParingError(f"{self.path} is for the target {target!r}, which this version of Paring does not have")
        self.classes, self.target = (
            [str(name) for name in classes or own],
            TARGETS[target].for_format(metadata.get("format", "int")),
        )
        self.preprocessing = Preprocessing.described(described) if "center_crop" in described else None
        self.encoder = Encoder.beside(self.path, described) if "tokenizer" in described else None
        self.runner = self.target.open(self.path, threads=threads)
        self.task_settings: dict[str, Any] = metadata.get("task") or {"kind": "classification"}
        self.task = _task_in(self.task_settings, self.classes)
        self.problems: dict[str, str] = {}

    @staticmethod
    def preprocessing_of(run_or_file: Path) -> dict[str, Any]:
        described = metadata_in(file_of(run_or_file)).get("preprocessing")
        return described if isinstance(described, dict) else {}

    def _run(self, inputs: Any) -> Any:
        if isinstance(inputs, dict) and inputs.keys() == set(self.runner.names):
            inputs = {name: inputs[name] for name in self.runner.names}
        try:
            return self.runner.predict(inputs)
        except Exception as error:  # each runtime has errors of its own
            raise ParingError(
                f"{self.path} cannot take this input; it has {name_some(self.runner.names)}: {error}"
            ) from error

    def _outputs(self, given: list[str]) -> Iterator[tuple[list[str], Any]]:
        size = _BATCH if self.task_settings["kind"] in ("classification", "segmentation", "regression") else 1
        if self.preprocessing is not None:
            batches = batches_of(given, self.preprocessing, self.problems, size=size, workers=_WORKERS)
        else:
            batches = array_inputs(given) if self.encoder is None else text_inputs(self.encoder, given, size)
        for read, inputs in batches:
            yield read, self._run(inputs)

    def predict(self, paths: list[str]) -> Iterator[dict[str, Any]]:
        """`paths` are images; for a text model, texts or files of them; and else NumPy files."""
        own = part_of(self.task_settings["kind"], "standalone")
        about = {"file": self.path, "classes": self.classes, "preprocessing": self.preprocessing_of(self.path)}
        about["task"] = self.task_settings
        for read, output in self._outputs(paths):
            if own is not None:
                answer = own.answer(read[0], {name: y.numpy() for name, y in output.items()}, about)
                if "mask" in answer:
                    answer["mask"] = torch.tensor(answer["mask"])
                yield {"input": read[0], **answer}
                continue
            yield from ({"input": path, **answer} for path, answer in zip(read, self.task.answers(output), strict=True))

    def score_batches(self, batches: Iterable[Batch]) -> dict[str, float]:
        total, samples = cast(Any, 0.0), 0
        for inputs, target in batches:
            total, samples = (
                total + self.task.statistics(self._run(inputs), target).cpu().double(),
                samples + len(target),
            )
        return {**self.task.scores(total), "samples": samples}

    def labels(self, images: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """The label of each image, by the name of its folder and never by that folder's place."""
        spelled: dict[str, list[int]] = {}
        for label, name in enumerate(self.classes):
            spelled.setdefault(plain_name(name), []).append(label)
        found = {}
        for name in images:
            alike = spelled.get(plain_name(name), [])
            found[name] = [label for label in alike if self.classes[label] == name] or alike
        if unclear := [name for name, labels in found.items() if len(labels) != 1]:
            raise ParingError(
                f"the folders {name_some(unclear)} do not each name one of the file's classes, which are "
                f"{name_some(self.classes)}. Rename them, or give a name for each output in data.classes."
            )
        return {path: found[name][0] for name, paths in images.items() for path in paths}

    def score(self, labels: Mapping[str, int]) -> dict[str, float]:
        batches = self._outputs(list(labels))
        if (first := next(batches, None)) is None:
            raise unreadable(self.problems, advice="")
        outputs, paths = tee(chain([first], batches))
        targets = (torch.tensor([labels[path] for path in read]) for read, _ in paths)
        scores = evaluate(self.task, (output for _, output in outputs), targets)
        return {**scores, "samples": scores["count"]}
