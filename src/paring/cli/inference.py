"""`paring eval` and `paring predict`, which run an exported model in its own runtime.

That model is called the file here. Its metadata names its task, classes and preprocessing, and the task's handler knows
how to read data for it and how to show its answers. Overrides are the KEY=VALUE words of the command line.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from paring.config.plugins import task_of
from paring.config.schema import Config
from paring.config.validation import import_plugins
from paring.config.words import Overrides, key_of, plugins_named
from paring.data.images.folder_images import unreadable
from paring.data.images.pictures import write_png
from paring.errors import ParingError
from paring.inference.file import ShippedFile
from paring.plugins.registry import TASKS
from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars, say, warn
from paring.run.inference import ToScore, load_as_the_run_did, open_file, own_test_split
from paring.tasks.choice import load_data, scorer_for, settings_of
from paring.tasks.task import TaskHandler

# These overrides are ignored, since the file itself tells which kind of data it takes.
_IMPLIED_OVERRIDES = ("data=folder", "data=table", "data=text")


def _compose_and_set_threads(overrides: Overrides) -> Config:
    """Compose the config from the overrides, and make torch use its number of threads."""
    config = config_for(Request("train", list(overrides)))  # the keys are those of `paring train`
    if config.threads:
        torch.set_num_threads(config.threads)
    return config


def _custom_data(file: ShippedFile, overrides: Overrides) -> ToScore:
    """Return the scorer and the test batches for `data=custom` or `task=custom`.

    The task is the one that the file records, unless the overrides choose another.
    """
    config = _compose_and_set_threads(overrides)
    if config.task.kind == "auto":
        # A task that is not registered, or that takes labels of any form, needs the user's own code.
        if file.task.kind not in TASKS or TASKS[file.task.kind].labels == "any":
            raise ParingError("a file never supplies code to import; add the run's task=custom task._target_=...")
        config.task = file.task_with(config.task.metric)  # the file's task, with the user's metric if there is one
    data = load_data(config, Bars(enabled=False))  # with no progress bars
    # The file's names of the classes are used, unless the data has more classes than the file names.
    classes = file.classes if len(data.classes) <= len(file.classes) else data.classes
    return scorer_for(settings_of(task_of(config), config, data), classes), data.evaluation("test")


def _labelled_files(file: ShippedFile, handler: TaskHandler, overrides: Overrides) -> ToScore:
    """Return the scorer, and the batches of the folder, table or text that the overrides name.

    If that is the data that the file's run had, only the run's test split is scored.
    """
    config = _compose_and_set_threads(handler.eval_overrides(file, overrides))
    if config.data.classes is not None:
        file.rename_classes(config.data.classes)
    scorer = scorer_for(file.task_with(config.task.metric), file.classes)
    # `own_test_split` gives None for data that is not the run's.
    return scorer, own_test_split(file, config.data) or handler.test_batches(file, config)


def eval_command(source: Path, overrides: Overrides, *, as_json: bool) -> None:
    """Score a file on the labelled data that the overrides name, and print the score."""
    plugins = plugins_named(overrides)
    import_plugins(plugins)
    file, handler = open_file(source)
    data_overrides = [word for word in overrides if word not in _IMPLIED_OVERRIDES and key_of(word) != "plugins"]
    if "data=custom" in data_overrides or "task=custom" in data_overrides:
        scorer, batches = _custom_data(file, overrides)
    elif file.task.kind not in TASKS:
        raise ParingError(f"to score the task {file.task.kind!r}, name the module that registers it: plugins=[MODULE]")
    elif handler.needs_run_folder(file, data_overrides):  # scoring needs the run's settings, or its dense model
        scorer, batches = load_as_the_run_did(file, data_overrides, plugins)
    else:
        scorer, batches = _labelled_files(file, handler, data_overrides)
    scores = file.score(scorer, batches)
    for note in file.notes:
        warn(note)
    metric = scorer.metric
    samples = int(scores["samples"])
    runtime = file.backend.runs_in
    if as_json:
        result = {
            "score": scores[metric.name],
            "metric": metric.name,
            "samples": samples,
            "skipped": len(file.problems),  # the inputs that could not be read
            "file": str(file.path),
            "measured_in": runtime,
        }
        print(json.dumps(result))
    else:
        score = f"{metric.heading} {metric.shown(scores[metric.name])}"
        say(f"{score} on {samples:,} {handler.samples_are(file)}: {file.path} in {runtime}")


def predict_command(source: Path, inputs: Sequence[str], *, as_json: bool, out: Path | None, tokens: int) -> None:
    """Print a file's answer for each input. Answers that are pictures are saved in `out`, if it is given.

    `source` is an exported file or a run's folder. `inputs` are paths or texts, among which `plugins=[...]` may name
    modules to import. `tokens` is the most tokens that a language model generates.
    """
    import_plugins(plugins_named(inputs))
    file, handler = open_file(source)
    for note in file.notes:
        warn(note)
    for answer in handler.predict(file, [word for word in inputs if not word.startswith("plugins=")], tokens):
        # `draw` makes the picture, and is None if the answer is not one. For a picture, this call also takes the pixels
        # out of `answer`, and puts in their "shape".
        draw = handler.picture_of(file, answer)
        line = handler.in_words(file, answer)
        if draw and out:
            path = out / f"{Path(answer['input']).stem}.png"
            if path.exists():
                raise ParingError(f"{path} exists, and will not be overwritten; choose another --out")
            write_png(path, draw())
            answer["file"] = str(path)
            line += f" -> {path}"
        elif "shape" in answer:
            line += "; --out DIR saves it"
        if as_json:
            print(json.dumps(answer), flush=True)
        else:
            say(line)
    if file.problems:  # the images that could not be read
        raise unreadable(file.problems, advice="")
