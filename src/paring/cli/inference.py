"""`paring eval` and `paring predict`."""

import json
from collections.abc import Sequence
from pathlib import Path

from paring.cli.composition import Request, config_for
from paring.data.folder_images import require_readable, unreadable
from paring.data.folders import images_in, labelled_images
from paring.errors import ParingError, name_some
from paring.pipeline.inference import ShippedFile
from paring.runs.records import key_of
from paring.runs.terminal import say, warn

_KEYS = ("data.root", "data.classes", "data.skip_unreadable", "threads")


def _open(source: Path, *, classes: Sequence[str] | None = None, threads: int | None = None) -> ShippedFile:
    file = ShippedFile(source.expanduser(), classes=classes, threads=threads)
    if not file.target.is_run:
        warn(f"this file's own runtime is not run here; {file.target.runs_in} stands in for it")
    return file


def eval_command(source: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    if others := [word for word in overrides if key_of(word) not in _KEYS and word != "data=folder"]:
        raise ParingError(
            f"paring eval takes {', '.join(_KEYS)} as KEY=VALUE, and the rest from the file; it got {name_some(others)}"
        )
    if "data.root" not in map(key_of, overrides):
        raise ParingError("name the images to score: data.root=DIR, with one folder for each class")
    config = config_for(Request("train", ["data=folder", *(word for word in overrides if word != "data=folder")]))
    data, notes = config["data"], list[str]()
    file = _open(source, classes=data["classes"], threads=config["threads"])
    labels = file.labels(labelled_images(Path(data["root"]), notes))
    for note in notes:
        warn(note)
    file.problems.update(require_readable(list(labels), skip=data["skip_unreadable"])[1])
    scores = file.score(labels)
    if file.problems and not data["skip_unreadable"]:
        raise unreadable(file.problems)
    if file.problems:
        warn(f"Skipped {len(file.problems)} unreadable: {name_some(file.problems)}.")
    metric, samples = file.task.metric.name, int(scores["count"])
    if as_json:
        found = {"score": scores[metric], "metric": metric, "samples": samples, "skipped": len(file.problems)}
        print(json.dumps({**found, "file": str(file.path), "measured_in": file.target.runs_in}))
    else:
        say(f"{metric.capitalize()} {scores[metric]:.2%} on {samples:,} images: {file.path} in {file.target.runs_in}")


def predict_command(source: Path, inputs: Sequence[str], *, as_json: bool) -> None:
    file = _open(source)
    for answer in file.predict([path for given in inputs for path in images_in(given)]):
        if as_json:
            print(json.dumps(answer), flush=True)
        else:
            say(f"{answer['input']}: {answer['label']} ({answer['probability']:.1%})")
    if file.problems:
        raise unreadable(file.problems, advice="")
