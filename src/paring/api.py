"""`paring.compress`: the command line's run or search, for a model and data that are objects already."""

import html
import os
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from paring.config.choices import only_rounds
from paring.errors import ParingError
from paring.layers.checkpoints import read_checkpoint
from paring.models.language_models import is_language_model
from paring.recipes.composition import Request, compose, hydra_for, record_of
from paring.recipes.steps import run_steps
from paring.records.summaries import Summary
from paring.reports.terminal import Bars, table_as_text
from paring.reports.verdict import HEADINGS, summary_rows
from paring.run.given import Given, own_copy
from paring.run.given_earlier import CallOfFormat1
from paring.run.language.inference import shipped_model
from paring.run.launch import run_job
from paring.run.processes.process import SIGNALS, Interrupted, quiet_libraries, quiet_telemetry
from paring.run.storage.commands import quoted
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record, key_of
from paring.run.stored import compressed_model
from paring.scoring.scorer import Scorer
from paring.search.launch import run_search
from paring.system.files import read_mapping
from paring.system.seeding import kept_generators
from paring.tasks.detection.source import is_detector

_CHOICES = {"resize", "shrink", "prune", "quant", "experiment", "steps", "start"}
_NOT_IN_A_RECIPE = {
    **dict.fromkeys(("model", "weights"), "pass the model as `model`"),
    "data": "pass the data as `data`",
    **dict.fromkeys(("resume", "hydra.run.dir"), "name the folder as `out`"),
    "sweeps": "call compress once for each recipe",
}


@dataclass(repr=False)
class Result:
    """What `compress` returns. `path` is the file to ship, `folder` the run's folder and `summary` its `summary.json`.

    `model` is the compressed PyTorch model, in evaluation mode. It is loaded when it is first used.
    """

    folder: Path
    summary: Summary
    _load: Callable[[], nn.Module] = field(compare=False)

    @property
    def path(self) -> Path:
        return self.folder / self.summary["file"]["name"]

    @cached_property
    def model(self) -> nn.Module:
        with kept_generators():
            return self._load()

    def _verdict(self) -> str:
        objections = "; ".join(self.summary.get("objections", ()))
        return f"Not worth shipping: {objections}. It is in {self.path}" if objections else f"Ship {self.path}"

    def __repr__(self) -> str:
        return table_as_text(HEADINGS, summary_rows(self.summary)) + self._verdict()

    def _repr_html_(self) -> str:
        rows = [("th", HEADINGS), *(("td", row) for row in summary_rows(self.summary))]
        cells = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in rows)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table><p>{html.escape(self._verdict())}</p>"


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Handle signals and warnings as a command does, and leave the caller's generators and threads as they were."""
    threads = torch.get_num_threads()
    quiet_telemetry()
    try:
        with (
            SIGNALS.installed(),
            quiet_libraries(),
            kept_generators(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    except Interrupted as stop:
        raise (KeyboardInterrupt if stop.status == 128 + signal.SIGINT else SystemExit(stop.status)) from None
    finally:
        torch.set_num_threads(threads)


def _composed(request: Request) -> tuple[Record, Path]:
    with hydra_for(request) as hydra:
        record = record_of(request, composed := compose(hydra, request), composed.hydra)
        return record, Path(str(composed.hydra.run.dir)).expanduser().absolute()


def compress(
    model: nn.Module,
    data: Any,
    recipe: str | Sequence[str] | None = None,
    *,
    val: Any = None,
    test: Any = None,
    max_drop: float | None = None,
    minutes: float | None = None,
    out: str | os.PathLike[str] | None = None,
    inputs: Callable[[Any], Any] | None = None,
    labels: Callable[[Any], Any] | None = None,
    task: Scorer | str | None = None,
    tokenizer: Any = None,
    decode: Callable[[Any], Any] | None = None,
) -> Result:
    """Compress a copy of a trained model, export it, and measure the file beside the model as it was.

    `data`, `val` and `test` are each a DataLoader, a Dataset, a DataModule, a tensor, a list of batches or a list of
    texts, with or without labels. A split that is not given is set aside from `data`. `recipe` has the words of the
    command line, and has "quant=ptq" unless it names a method. With `max_drop`, in points, it searches for
    `minutes` for the fastest file that loses no more. `out` is the run's folder; a call with the same `out` goes on
    where the last one stopped.

    `inputs` and `labels` take those parts from a batch, where Paring cannot tell them apart. `task` is a task's
    name, or a `CustomTask` with your own loss and metric.
    `tokenizer` encodes texts, and is by default the one saved with the model.
    `decode` makes your model a detector: it turns the output into candidate boxes in pixels, and their class scores.
    """
    words = shlex.split(recipe) if isinstance(recipe, str) else list(recipe or ())
    if isinstance(task, str):
        words, task = [f"task={task}", *words], None
    for key in (key for key in map(key_of, words) if key in _NOT_IN_A_RECIPE or key.startswith("model.")):
        raise ParingError(f"the recipe cannot set {key}; {_NOT_IN_A_RECIPE.get(key, _NOT_IN_A_RECIPE['model'])}")
    if max_drop is None and (minutes is not None or any(key_of(word).startswith("search.") for word in words)):
        raise ParingError("`minutes` and the search keys are for a search; give `max_drop` to start one")
    chosen = max_drop is not None or _CHOICES.intersection(map(key_of, words))
    words = ["model=given", "data=given", *([] if chosen else ["quant=ptq"]), *words]
    if out is not None:
        words.append(f"hydra.run.dir={quoted(os.fspath(out))}")
    with _as_a_command():
        earlier = None if out is None else CallOfFormat1.left_in(Path(out).expanduser())
        source = Given(own_copy(model), data, val, test, inputs, labels, task, tokenizer, decode, earlier)
        implied = (
            "detection" if decode or is_detector(source.model) else is_language_model(source.model) and "causal_lm"
        )
        if implied and task is None and "task" not in map(key_of, words):
            words.insert(2, f"task={implied}")
        request = partial(Request, files={"model": earlier.files["model"]} if earlier else {}, measured=source.results)
        if max_drop is None and "steps" in map(key_of, words):
            folder = run_steps(request("train", words), source)
        elif max_drop is None:
            record, folder = _composed(request("train", words))
            if record.config["task"]["kind"] == "auto" and only_rounds(record.config):  # whose defaults follow the task
                kind = source(record.config, Bars(enabled=False)).data.task["kind"]
                if kind in ("fidelity", "embedding"):
                    record, folder = _composed(request("train", [*words, f"task={kind}"]))
            run_job(record, folder, in_sweep=True, source=source)
        else:
            words += [f"search.max_drop={max_drop}", *([] if minutes is None else [f"search.minutes={minutes}"])]
            folder = run_search(request("search", words), source) / "best"
    summary, checkpoint = cast(Summary, read_mapping(RunFolder(folder).summary)), RunFolder(folder).checkpoint
    if checkpoint.exists():
        return Result(folder, summary, lambda: compressed_model(source.build, read_checkpoint(checkpoint)).eval())
    return Result(folder, summary, lambda: shipped_model(folder / summary["file"]["name"]))
