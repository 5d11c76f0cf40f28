"""Opening a finished run's file on its own, and finding the samples that `paring eval` scores it on.

A run is one job of compression. Its folder holds its record (with its config), its checkpoint, a summary once it has
finished, and the exported file that is to be shipped. A target is the runtime for which that file was written. The
"dense" model is the one from before compression.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from paring import migrations
from paring.config.schema import DataConfig
from paring.config.validation import validate
from paring.config.words import Overrides, key_of, value_of
from paring.data.images.folders import images_in
from paring.data.tables.texts import TextData
from paring.errors import ParingError, warn
from paring.graph.inputs import Batch
from paring.inference.file import ShippedFile
from paring.layers.checkpoints import InputRecord, read_checkpoint
from paring.plugins.registry import TARGETS, TASKS, target_in, target_named, usual_task
from paring.plugins.target import Target
from paring.reports.terminal import Bars
from paring.run.start import open_run
from paring.run.storage.commands import paths_to_repeat, require_supplied
from paring.run.storage.folder import RunFolder
from paring.run.stored import UNUSED_SECTIONS
from paring.run.workload import from_config
from paring.scoring.scorer import Scorer
from paring.targets.backend import backend_of
from paring.tasks.choice import handler_of, load_data, scorer_for
from paring.tasks.task import TaskHandler

ToScore = tuple[Scorer, Iterable[Batch]]
"""How `paring eval` scores a file, and on which batches."""


def file_of(path: Path) -> Path:
    """Return the file that the run in this folder says to ship, or else `path` itself."""
    if not path.is_dir():
        return path
    folder = RunFolder(path)
    # The names to look for, in order. Those without a suffix are left out, since they are folders.
    names = [target.file_name for target in TARGETS.values() if Path(target.file_name).suffix]
    summary = folder.read_summary()
    if summary:
        # An earlier release's summary names no file, since the name was always the same.
        # Only the last part of a stored name is used, so that it cannot point into another folder.
        names.insert(0, Path(summary.get("file", {}).get("name", migrations.FORMER_DEFAULT_FILE)).name)
    for name in names:
        if (path / name).exists():
            return path / name
    if (path / "config.json").is_file():  # the folder itself is the model, as transformers saves one
        return path
    if folder.record_file.is_file() and not summary:
        raise ParingError(f"the run in {path} has not written its file; finish it with paring train resume={path}")
    raise ParingError(f"{path} holds no {names[0]}; give a finished run's folder, or an exported file")


def _reader_of(path: Path) -> Target:
    """Return a target that can read the file's metadata: the first one whose files have the same suffix.

    The target of the run around the file is tried first, then the user's own targets, and then Paring's.
    """
    # A target's `home` is the module that defines it. False sorts first, so Paring's own targets come last.
    candidates = sorted(TARGETS.values(), key=lambda target: target.home.startswith("paring."))
    if summary := RunFolder(path.parent).read_summary():
        candidates.insert(0, target_in(summary))
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix or path.is_dir():  # a file without a suffix must not match a target that writes a folder
        for target in candidates:
            if Path(target.file_name).suffix == suffix:
                return target
    # No suffix matches, so fall back on the target that is assumed for files which name none.
    return TARGETS[migrations.FORMER_DEFAULT_TARGET]


def open_file(run_or_file: Path) -> tuple[ShippedFile, TaskHandler]:
    """Open a shipped file, and return it with the handler of its task.

    A file never supplies code to import. So if its task is not registered, the handler shows the raw outputs.
    """
    path = file_of(run_or_file.expanduser())
    reader = _reader_of(path)
    metadata = backend_of(reader).metadata(path)
    # A file from an earlier release may name no task.
    task_name = (metadata.get("task") or migrations.FORMER_DEFAULT_TASK)["kind"]
    if task_name not in TASKS:
        warn(f"the task {task_name!r} is not registered, so the outputs are shown as they are; add plugins=[MODULE]")
        task_name = usual_task("any").name  # the task that accepts labels of any form
    handler = handler_of(task_name)
    # `handler.answer` computes the model's output from the file's graphs.
    file = ShippedFile(path, metadata, target_named(str(metadata.get("target", reader.name))), handler.answer)
    file.backend.require_runtime()
    if not file.backend.runs_in_own_runtime:
        file.notes.append(f"this file's own runtime is not run here; {file.backend.runs_in} stands in for it")
    return file, handler


def own_test_split(file: ShippedFile, asked: DataConfig) -> Iterable[Batch] | None:
    """Return the test batches of the file's run, if `asked` names that run's data or a copy of it, or else None.

    A run may have set its test samples aside at random, which the data's folder does not show. So the data is loaded
    with the run's settings, and its fingerprint is compared with the run's.
    """
    folder = RunFolder(file.path.parent)
    summary = folder.read_summary()
    record = folder.record() if summary else None
    if record is None or record.config.data.kind not in ("folder", "table"):
        return None
    settings = record.config.data
    root = Path(asked.root)
    is_other_path = Path(settings.root).resolve() != root.resolve()
    # Under this metric the run was scored against the dense model's answers, and not against labels.
    if summary["metric"]["name"] == "top_class":
        return None
    if is_other_path and settings.kind == "folder" and len(images_in(str(root))) < summary["test_images"] + 2:
        return None  # too few to be a copy, which would also hold a training and a validation sample
    encoder = file.encoder  # turns the texts of a table into tokens, and is None for a model of images
    # The config needs a model that suits the data, but it is never built.
    if encoder is None:
        model = {"kind": "small_cnn"}
        settings = settings.changed(transforms=None)
    else:
        # It is not the run's data if the user asks for another label column, or names other text columns.
        if asked.label != encoder.label:
            return None
        if asked.text and asked.text != encoder.columns:
            return None
        model = {"kind": "custom", "_target_": "unused"}
        settings = settings.changed(tokenizer=str(folder.path.absolute()), max_length=encoder.max_length)
    config = {
        "model": model,
        "data": settings.changed(root=str(root)),
        "task": {"kind": file.task.kind},
        **UNUSED_SECTIONS,  # placeholders for the optimizer and the logger, which every config must have
    }
    recorded_input = InputRecord(preprocessing=summary["preprocessing"], classes=summary.get("classes"))  # type: ignore[typeddict-item]
    try:
        data = load_data(validate(config), Bars(enabled=False), recorded_input)
    except ParingError:
        if is_other_path:  # these are other samples, which need not make a whole data set
            return None
        raise
    if isinstance(data, TextData) and encoder is not None:
        data.encoder = encoder  # the file's encoder pads the texts as the model needs
    if "test" in data.unlabelled:  # the names of the splits that have no labels
        return None
    if data.fingerprint == summary["identity"]["data"]:
        return data.evaluation("test")
    if not is_other_path and "test" in data.derived_splits:  # those that were set aside from the training data
        raise ParingError(
            f"{root} has changed since the run set its test samples aside, so they cannot be told from those that it "
            "trained on; give a folder of test samples alone"
        )
    return None


def load_as_the_run_did(file: ShippedFile, overrides: Overrides, plugins: Sequence[str]) -> ToScore:
    """Load data with the settings that the file's run has stored, changed by the `overrides`.

    Return the scorer and the test batches. If the data is not the run's and has no test split of its own, all of its
    samples are returned. `plugins` are the modules to import, as the user has named them.
    """
    folder = RunFolder(file.path.parent)
    record = folder.record()
    if record is None or not folder.checkpoint.exists():
        raise ParingError(f"paring eval needs the run's folder around {file.path}, with its checkpoint")
    stored = record.config.picked("model", "data", "task", "baseline", "seed", "cache_dir")
    stored["task"]["kind"] = file.task.kind
    for override in overrides:
        group, _, key = key_of(override).partition(".")
        if group not in ("data", "task", "model") or not key:
            raise ParingError(f"for this task, paring eval takes the keys of data, task and model; it got {override}")
        value = value_of(override)
        stored[group][key] = value if key == "root" else yaml.safe_load(value)  # a path such as 007 must stay text
    # A stored config is not trusted to name code to import, and it holds no credentials, so the user must type such
    # keys again. `paths_to_repeat` finds them, each as a tuple such as ("model", "_target_").
    keys_to_retype = map(".".join, paths_to_repeat(stored))
    missing = [key for key in keys_to_retype if key not in map(key_of, overrides)]
    # `require_supplied` raises if any are missing. It is called only where they are needed: here to load the data, and
    # below to build the dense model.
    if any(key.startswith("data.") for key in missing):
        require_supplied(missing)
    record.config = validate({**stored, **UNUSED_SECTIONS, "plugins": list(plugins)})
    # In Paring's part of the checkpoint, "input" describes the run's data, and "dense" holds the dense model's weights.
    section = read_checkpoint(folder.checkpoint)["paring"]
    bars = Bars(enabled=False)
    workload = from_config(record.config, bars, section["input"])  # the data, the task and the model's builder
    data = workload.data
    # Without labels, the file is scored against the dense model, so the code that builds that model is needed too.
    if workload.handler.task.imitates or data.task.get("unlabelled"):
        require_supplied(missing)
        # This run's data has the dense model's outputs in place of labels. The workload is loaded already. The
        # section's "input" is withheld, since with it any data but the run's own would be refused.
        run = open_run(record, folder, bars, source=lambda *_: workload, section={"dense": section["dense"]})
        scorer = run.scorer()
        data = run.data
    else:
        scorer = scorer_for(file.task_with(record.config.task.metric).changed(**data.live), file.classes)
    is_new_data = data.fingerprint != section["input"]["fingerprint"]
    # A "derived" split was set aside from the training data. The model has seen no part of new data, so all is scored.
    splits = ("test", "val", "train") if is_new_data and "test" in data.derived_splits else ("test",)
    return scorer, (batch for split in splits for batch in data.evaluation(split))
