"""`paring eval` and `paring predict`."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from paring.cli.language import continue_prompts, eval_language, language_folder
from paring.config.validation import validate
from paring.data.batches import Batch
from paring.data.images.folder_images import require_readable, unreadable
from paring.data.images.folders import images_in, labelled_images
from paring.errors import ParingError, name_some
from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars, say, warn
from paring.run.inference.inputs import labelled_texts, paired_images
from paring.run.inference.shipped_file import ShippedFile, file_of
from paring.run.storage.commands import keys_to_repeat, quoted
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import key_of
from paring.system.files import read_mapping, write_bytes
from paring.targets.choice import metadata_in
from paring.tasks import imitates, part_of
from paring.tasks.choice import build_task
from paring.tasks.detection.pictures import drawn_answer
from paring.tasks.pictures import picture_of

_KEYS = (
    "data.root",
    "data.classes",
    "data.skip_unreadable",
    "data.text",
    "data.label",
    "data.decimal",
    "task.metric",
    "threads",
)
_SOURCES = ("data=folder", "data=table")


def _open(source: Path, *, classes: Sequence[str] | None = None, threads: int | None = None) -> ShippedFile:
    file = ShippedFile(source.expanduser(), classes=classes, threads=threads)
    if not file.target.is_run:
        warn(f"this file's own runtime is not run here; {file.target.runs_in} stands in for it")
    return file


def _score_classes(file: ShippedFile, data: dict[str, Any], notes: list[str]) -> dict[str, float]:
    labels = file.labels(labelled_images(Path(data["root"]), notes))
    file.problems.update(require_readable(list(labels), skip=data["skip_unreadable"])[1])
    scores = file.score(labels)
    if file.problems and not data["skip_unreadable"]:
        raise unreadable(file.problems)
    notes += [f"Skipped {len(file.problems)} unreadable: {name_some(file.problems)}."] * bool(file.problems)
    return scores


def _score_own_data(source: Path, overrides: Sequence[str]) -> tuple[ShippedFile, dict[str, float]]:
    """The test split of a DataModule."""
    from paring.run.job import task_settings  # which loads Lightning
    from paring.run.loading import load_data

    config = config_for(Request("train", list(overrides)))
    file = _open(source, threads=config["threads"])
    if config["task"]["kind"] == "auto":
        if file.task_settings["kind"] == "custom":
            raise ParingError("a file never supplies code to import; add the run's task=custom task._target_=...")
        config["task"] = {**file.task_settings, "metric": config["task"]["metric"] or file.task_settings.get("metric")}
    data = load_data(config, Bars(enabled=False))
    data.classes = file.classes if len(data.classes) <= len(file.classes) else data.classes
    file.task = build_task(task_settings(config, data), data.classes)
    return file, file.score_batches(data.evaluation("test"))


def _own_test_split(file: ShippedFile, root: Path, asked: Mapping[str, Any]) -> Iterable[Batch] | None:
    """The run's test samples, if `root` is its data or a copy. No folder shows which samples it set aside."""
    from paring.run.loading import load_data

    folder = RunFolder(file.path.parent)
    if not folder.summary.is_file() or (record := folder.record()) is None:
        return None
    settings, summary = record.config["data"], read_mapping(folder.summary)
    if settings["kind"] not in ("folder", "table") or summary["metric"]["name"] == "top_class":
        return None
    moved = Path(settings["root"]).resolve() != root.resolve()
    if moved and settings["kind"] == "folder" and len(images_in(str(root))) < summary["test_images"] + 2:
        return None
    if file.encoder is not None and (asked["label"], asked["text"] or file.encoder.columns) != (
        file.encoder.label,
        file.encoder.columns,
    ):
        return None
    model = {"kind": "small_cnn"} if file.encoder is None else {"kind": "custom", "_target_": "unused"}
    own = (
        {"transforms": None}
        if file.encoder is None
        else {"tokenizer": str(folder.path.absolute()), "max_length": file.encoder.max_length}
    )
    plain = {
        "model": model,
        "task": {"kind": file.task_settings["kind"]},
        "optim": {"kind": "adamw"},
        "logger": {"kind": "none"},
    }
    started = {"preprocessing": summary["preprocessing"], "classes": summary.get("classes")}
    try:
        data = load_data(
            validate({**plain, "data": settings | own | {"root": str(root)}}), Bars(enabled=False), started
        )
    except ParingError:
        if moved:  # other samples, which need not make a whole data set
            return None
        raise
    if file.encoder is not None:
        data.encoder = file.encoder  # type: ignore[attr-defined]  # which pads as the model needs
    if data.fingerprint == summary["identity"]["data"] and "test" not in data.unlabelled:
        return data.evaluation("test")
    if not moved and "test" in data.cut and "test" not in data.unlabelled:
        raise ParingError(
            f"{root} has changed since the run set its test samples aside, so they cannot be told from those that it "
            "trained on; give a folder of test samples alone"
        )
    return None


def _is_paired(task: Mapping[str, Any]) -> bool:
    return "masks" in task or task["kind"] not in ("classification", "binary")


def _score_files(source: Path, overrides: Sequence[str]) -> tuple[ShippedFile, dict[str, float]]:
    words, notes = [word for word in overrides if word not in _SOURCES], list[str]()
    if others := [word for word in words if key_of(word) not in _KEYS]:
        raise ParingError(
            f"paring eval takes {', '.join(_KEYS)} as KEY=VALUE, or data=custom with its keys, and the rest from the "
            f"file; it got {name_some(others)}"
        )
    if "data.root" not in map(key_of, words):
        raise ParingError("name what to score: data.root=DIR, laid out as the run's own data was")
    described = ShippedFile.preprocessing_of(source.expanduser())
    own = (
        ["data=table", f"data.label={quoted(described['label'] or 'label')}"]
        if "tokenizer" in described
        else ["data=folder"]
    )
    config = config_for(Request("train", [*own, *words]))
    data, root = config["data"], Path(config["data"]["root"])
    file = _open(source, classes=data["classes"], threads=config["threads"])
    if (file.encoder is None and file.preprocessing is None) or file.task_settings["kind"] == "custom":
        raise ParingError(
            f"{file.path} does not say how to prepare an image, or how to score it: one from data=custom or "
            "task=custom cannot. Give the run's data=custom data._target_=..., and its task, in place of data.root."
        )
    if file.task_settings["kind"] == "fidelity":
        if file.task_settings["metric"] != "top_class" or not file.classes:
            raise ParingError(
                f"{file.path} was made without labels and gives no class scores, so labels cannot score it"
            )
        file.task_settings = {"kind": "classification"}
        file.task = build_task(file.task_settings, file.classes)
    if metric := config["task"]["metric"]:
        file.task = build_task({**file.task_settings, "metric": metric}, file.classes)
    batches = _own_test_split(file, root, data)
    if batches is None and file.encoder is not None:
        batches = labelled_texts(
            file.encoder, data, None if file.task_settings["kind"] == "regression" else file.classes, notes
        )
    elif batches is None and file.preprocessing is not None and _is_paired(file.task_settings):
        batches = paired_images(file.preprocessing, file.task_settings, len(file.classes), root, notes)
    scores = _score_classes(file, data, notes) if batches is None else file.score_batches(batches)
    for note in notes:
        warn(note)
    return file, scores


def _score_as_run(source: Path, overrides: Sequence[str]) -> tuple[ShippedFile, dict[str, float]]:
    """Score a task that reads its own files, or needs the dense model, with the settings that its run has stored."""
    from paring.layers.checkpoints import read_checkpoint
    from paring.run.job import task_settings
    from paring.run.start import opened
    from paring.run.workload import from_config

    file, words = _open(source), [word for word in overrides if word not in _SOURCES]
    if (record := (folder := RunFolder(file.path.parent)).record()) is None or not folder.checkpoint.exists():
        raise ParingError(f"paring eval needs the run's folder around {file.path}, with its checkpoint")
    if others := [word for word in words if not key_of(word).startswith(("data.", "task.", "model."))]:
        raise ParingError(
            f"for this task, paring eval takes the keys of data, task and model; it got {name_some(others)}"
        )
    stored: dict[str, Any] = {key: dict(record.config)[key] for key in ("model", "data", "task", "seed", "cache_dir")}
    for word in words:
        group, key = key_of(word).split(".", 1)
        stored[group][key] = word.partition("=")[2] if key == "root" else yaml.safe_load(word.partition("=")[2])
    missing = [key for key in keys_to_repeat(stored) if key not in map(key_of, words)]
    untrusted = ParingError(f"a stored run never supplies code to import. If you trust it, add: {name_some(missing)}")
    if any(key.startswith("data.") for key in missing):
        raise untrusted
    record.config = validate({**stored, "optim": {"kind": "adamw"}, "logger": {"kind": "none"}})
    section = read_checkpoint(folder.checkpoint)["paring"]
    data = (workload := from_config(record.config, Bars(enabled=False), section["input"])).data
    settings = file.task_settings | {"metric": stored["task"].get("metric") or file.task.metric.name}
    file.task = build_task(settings, file.classes)
    if imitates(task_settings(record.config, data)):  # which needs the dense model
        if missing:
            raise untrusted
        job = opened(record, folder, Bars(enabled=False), lambda *_: workload, section, same_data=False)
        file.task, data = job.task(), job.data
    is_new = data.fingerprint != section["input"]["fingerprint"]
    splits = ("test", "val", "train") if is_new and "test" in data.cut else ("test",)
    return file, file.score_batches(batch for split in splits for batch in data.evaluation(split))


def eval_command(source: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    if (folder := language_folder(source)) is not None:
        return eval_language(folder, overrides, as_json=as_json)
    own = {"data=custom", "task=custom"}.intersection(overrides)
    settings = {} if own else metadata_in(file_of(source.expanduser())).get("task") or {}
    scored_by_dense = settings.get("kind") == "fidelity" and (
        settings["metric"] != "top_class" or "data.label=null" in overrides
    )
    as_run = scored_by_dense or part_of(settings.get("kind", ""), "source")
    file, scores = (_score_own_data if own else _score_as_run if as_run else _score_files)(source, overrides)
    metric, samples = file.task.metric, int(scores["samples"])
    if as_json:
        found = {"score": scores[metric.name], "metric": metric.name, "samples": samples, "skipped": len(file.problems)}
        print(json.dumps({**found, "file": str(file.path), "measured_in": file.target.runs_in}))
    else:
        what = f"{samples:,} {'samples' if file.preprocessing is None else 'images'}"
        say(f"{metric.heading} {metric.shown(scores[metric.name])} on {what}: {file.path} in {file.target.runs_in}")


def _save_picture(answer: dict[str, Any], out: Path | None, classes: Sequence[str]) -> None:
    """A mask, an image or a drawing of boxes goes to a file of its input's size, or nowhere."""
    tensor = answer.pop("mask", answer.pop("image", None))
    if tensor is not None:
        answer["shape"] = list(tensor.shape)
    if out is not None and (tensor is not None or "boxes" in answer):
        if (path := out / f"{Path(answer['input']).stem}.png").exists():
            raise ParingError(f"{path} exists, and will not be overwritten; choose another --out")
        picture = drawn_answer(answer, classes) if tensor is None else picture_of(tensor, answer["input"])
        picture.save(stream := io.BytesIO(), "PNG")
        write_bytes(path, stream.getvalue())
        answer["file"] = str(path)


def _in_words(answer: dict[str, Any]) -> str:
    where = f" -> {answer['file']}" if "file" in answer else "; --out DIR saves it" * ("shape" in answer)
    if "shares" in answer:
        return ", ".join(f"{name} {share:.1%}" for name, share in answer["shares"].items()) + where
    if "boxes" in answer:
        return (
            ", ".join(f"{box['label']} ({box['score']:.0%}) at {box['box']}" for box in answer["boxes"]) or "no box"
        ) + where
    if "spans" in answer:
        return ", ".join(f"{span['text']} ({span['label']})" for span in answer["spans"]) or "no entity"
    if "labels" in answer:
        return ", ".join(f"{name} ({chance:.1%})" for name, chance in answer["labels"].items()) or "no label"
    if "label" in answer:
        return f"{answer['label']} ({answer['probability']:.1%})"
    return f"an image of {answer['shape']}{where}" if "shape" in answer else json.dumps(answer["value"])


def predict_command(
    source: Path, inputs: Sequence[str], *, as_json: bool, out: Path | None = None, tokens: int = 32
) -> None:
    if (folder := language_folder(source)) is not None:
        return continue_prompts(folder, inputs, tokens, as_json=as_json)
    file = _open(source)
    given = list(inputs) if file.preprocessing is None else [path for each in inputs for path in images_in(each)]
    for answer in file.predict(given):
        _save_picture(answer, out, file.classes)
        if as_json:
            print(json.dumps(answer), flush=True)
        else:
            say(f"{answer['input']}: {_in_words(answer)}")
    if file.problems:
        raise unreadable(file.problems, advice="")
