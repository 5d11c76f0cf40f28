"""`paring.compress`: a run or a search as on the command line, but for a model and data that are Python objects.

A run compresses the model in one way, and keeps its results in a folder. A search compares many runs. Either is set up
by a recipe, which is a list of Hydra overrides such as "quant=ptq".
"""

import os
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring import migrations
from paring.config.words import key_of, quoted
from paring.errors import ParingError
from paring.layers.checkpoints import read_checkpoint
from paring.layers.copies import own_copy
from paring.plugins.registry import target_in
from paring.recipes.composition import Request, compose, folder_of, hydra_for, record_of
from paring.recipes.steps import run_steps
from paring.records.summaries import Summary
from paring.reports.templating import render
from paring.reports.terminal import table_as_text
from paring.reports.verdict import HEADINGS, summary_rows
from paring.run.given import GivenSource
from paring.run.launch import run_job
from paring.run.processes.process import SIGNALS, Interrupted, quiet_libraries, quiet_telemetry
from paring.run.storage.folder import RunFolder
from paring.run.stored import compressed_model
from paring.scoring.scorer import Scorer
from paring.search.launch import run_search
from paring.sources.objects import Objects
from paring.system.seeding import kept_generators
from paring.targets.backend import backend_of
from paring.targets.weights.backend import WeightsBackend
from paring.tasks.task import Builder

# A recipe that sets none of these keys gets `quant=ptq`.
_METHOD_KEYS = {"resize", "shrink", "prune", "quant", "experiment", "steps", "start"}
_NOT_IN_A_RECIPE = {  # each key that a recipe may not set, and what to do instead
    "model": "pass the model as `model`",
    "weights": "pass the model as `model`",
    "data": "pass the data as `data`",
    "resume": "name the folder as `out`",
    "hydra.run.dir": "name the folder as `out`",
    "sweeps": "call compress once for each recipe",
}


@dataclass(repr=False)
class Result:
    """What `compress` returns. `path` is the file to ship, `folder` the run's folder and `summary` its `summary.json`.

    `model` is the compressed PyTorch model, in evaluation mode. It is loaded when it is first used.
    """

    folder: Path
    summary: Summary
    _build: Builder = field(compare=False)  # builds the uncompressed model, into which the checkpoint is loaded

    @property
    def path(self) -> Path:
        return self.folder / self.summary["file"]["name"]

    @cached_property
    def model(self) -> nn.Module:
        checkpoint = RunFolder(self.folder).checkpoint
        with kept_generators():  # building a model must not change the caller's random state
            if checkpoint.exists():
                return compressed_model(self._build, read_checkpoint(checkpoint)).eval()
            # A model that was compressed block by block has no checkpoint, and is loaded from its exported file.
            backend = backend_of(target_in(self.summary))  # the code for the runtime that the file was made for
            if not isinstance(backend, WeightsBackend):
                raise ParingError(f"{checkpoint} has been deleted, so only the file in {self.folder} is left")
            return backend.load(self.path)

    def _verdict(self) -> str:
        """Return a sentence that says to ship the file, or gives the run's reasons against that."""
        objections = "; ".join(self.summary.get("objections", ()))
        return f"Not worth shipping: {objections}. It is in {self.path}" if objections else f"Ship {self.path}"

    def __repr__(self) -> str:
        return table_as_text(HEADINGS, summary_rows(self.summary)) + self._verdict()

    def _repr_html_(self) -> str:
        rows = summary_rows(self.summary)
        return render("paring.run.shipping", "result.html", headings=HEADINGS, rows=rows, verdict=self._verdict())


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Handle signals and warnings as a command does, and then leave the process as it was.

    That includes torch's number of threads, and the environment, which Paring, Lightning or W&B change.
    """
    threads = torch.get_num_threads()
    environment = dict(os.environ)
    try:
        with (
            SIGNALS.installed(),  # a signal then raises `Interrupted`
            quiet_libraries(),
            kept_generators(),  # restores the random generators afterwards
            torch.inference_mode(False),  # the caller may have switched gradients off, but training needs them
            torch.enable_grad(),
        ):
            quiet_telemetry()
            yield
    except Interrupted as stop:
        if stop.status == 128 + signal.SIGINT:  # as in a shell, the status is 128 plus the signal's number
            raise KeyboardInterrupt from None
        raise SystemExit(stop.status) from None
    finally:
        torch.set_num_threads(threads)
        for name in os.environ.keys() - environment:
            del os.environ[name]
        os.environ.update(environment)


def _overrides_of(
    recipe: str | Sequence[str] | None, task: object, max_drop: float | None, minutes: float | None
) -> list[str]:
    """Return the overrides of the command that a call of `compress` stands for. Refuse keys that it cannot take."""
    overrides = shlex.split(recipe) if isinstance(recipe, str) else list(recipe or ())
    if isinstance(task, str):
        overrides.insert(0, f"task={task}")
    keys = [key_of(override) for override in overrides]
    for key in keys:
        # A key such as `model.name` is refused as `model` is.
        if advice := _NOT_IN_A_RECIPE.get("model" if key.startswith("model.") else key):
            raise ParingError(f"the recipe cannot set {key}; {advice}")
    if max_drop is not None:
        overrides.append(f"search.max_drop={max_drop}")
        if minutes is not None:
            overrides.append(f"search.minutes={minutes}")
    elif minutes is not None or any(key.startswith("search.") for key in keys):
        raise ParingError("`minutes` and the search keys are for a search; give `max_drop` to start one")
    elif _METHOD_KEYS.isdisjoint(keys):
        overrides.insert(0, "quant=ptq")
    return ["model=given", "data=given", *overrides]  # "given" stands for the caller's Python objects


def _execute(request: Request) -> Path:
    """Do what the request asks for, and return the folder of the run whose file is to ship."""
    if request.command == "search":
        return run_search(request, request.source) / "best"
    if "steps" in request.typed:  # the recipe asks for a chain of runs
        return run_steps(request)
    # For a single run, compose its config from the overrides, and make the record of it from which the run starts.
    with hydra_for(request) as hydra:
        composed = compose(hydra, request)
        record = record_of(request, composed, composed.hydra)
        folder = folder_of(composed)
    run_job(record, folder, finished_ok=True, source=request.source)  # as in a sweep, a finished run is no error
    return folder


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
    command line, and gets "quant=ptq" unless it names a method. With `max_drop`, the call instead searches for the
    fastest file whose score drops by no more than that many points, and spends `minutes` on the search. `out` is the
    run's folder; a call with the same `out` goes on where the last one stopped.

    `inputs` and `labels` take those parts from a batch, where Paring cannot tell them apart. `task` is a task's
    name, or a `CustomTask` with your own loss and metric.
    `tokenizer` encodes texts, and is by default the one saved with the model.
    `decode` makes your model a detector: it turns the output into candidate boxes in pixels, and their class scores.
    """
    overrides = _overrides_of(recipe, task, max_drop, minutes)
    if out is not None:
        overrides.append(f"hydra.run.dir={quoted(os.fspath(out))}")
    with _as_a_command():
        out_folder = Path(out or "").expanduser()
        # To resume a folder that an earlier release began, the model and the data must be treated as it treated them.
        # That release identified the model by a digest of its code, and split a list of batches only between batches
        # (`whole_batches`). For any other folder, `old_digest` is None.
        old_digest = None if out is None else migrations.model_code_digest_in(out_folder)
        scorer = None if isinstance(task, str) else task
        whole_batches = old_digest is not None
        objects = Objects(
            own_copy(model), data, val, test, inputs, labels, scorer, tokenizer, decode, whole_batches=whole_batches
        )
        source = GivenSource(objects, out_folder, old_digest)  # gives the run its model and its data
        # The command "train" makes a run, even one without training.
        folder = _execute(Request("train" if max_drop is None else "search", overrides, source=source))
    return Result(folder, RunFolder(folder).read_summary(), source.build)
