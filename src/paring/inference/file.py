"""An exported file on its own, with the classes and the preprocessing that it carries."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import Any

from paring import migrations
from paring.config.schema import PluginConfig
from paring.data.images.preprocessing import Preprocessing
from paring.data.tables.tokens import Encoder
from paring.errors import ParingError, name_some
from paring.graph.inputs import Batch
from paring.plugins.target import Target
from paring.records.summaries import Figures
from paring.scoring.scorer import Scorer
from paring.system.files import PlainData
from paring.targets.artifact import Answer, Artifact, Split
from paring.targets.backend import backend_of
from paring.targets.runner import Runner

Prediction = dict[str, Any]
"""What `paring predict` answers for one input."""


class ShippedFile:
    """An exported file that is open for scoring and predicting, with what its metadata says.

    `steps` is the metadata's description of how to prepare an input. From it, a file for images gets a `preprocessing`
    and a file for texts gets an `encoder`. Both are None if the file takes prepared arrays.

    The `target` is the runtime that the file was exported for, and `backend` opens and runs files in that runtime.

    `problems` gathers each image that could not be read, with the reason. `notes` gathers anything else that the user
    should be told.
    """

    def __init__(self, path: Path, metadata: PlainData, target: Target, answer: Answer) -> None:
        if not isinstance(metadata.get("preprocessing"), dict) or not isinstance(metadata.get("classes"), list):
            raise ParingError(
                f"{path} does not say how to prepare an image, or what its classes are. "
                "The file of a run does; one that you exported yourself has only the metadata that you gave it."
            )
        self.path = path
        self.metadata = metadata
        self._answer = answer  # the function that runs the file's graphs on a batch, and returns the model's output
        self.backend = backend_of(target, metadata.get("format", "int"), self._guarded_answer)
        self.classes = [str(name) for name in metadata["classes"]]
        # An older file may record no task, and then gets the one that was the default.
        self.task = PluginConfig(metadata.get("task") or migrations.FORMER_DEFAULT_TASK)
        self.steps: PlainData = metadata["preprocessing"]
        # The steps for images have the key "center_crop", and those for texts have "max_length".
        self.preprocessing = Preprocessing.described(self.steps) if "center_crop" in self.steps else None
        self.encoder = Encoder.beside(path, self.steps) if "max_length" in self.steps else None
        self.problems: dict[str, str] = {}
        self.notes: list[str] = []

    @cached_property
    def artifact(self) -> Artifact:
        """Return the file as the runtime has loaded it."""
        return self.backend.open_file(self.path)

    def _guarded_answer(self, runners: Mapping[str, Runner], inputs: Any) -> Any:
        """Run the file on a batch, and explain the error if it cannot take the inputs.

        Inputs that come by name are first put in the order in which the file takes them.
        """
        names = next(iter(runners.values())).names  # there is a runner for each graph; these are the first one's inputs
        if isinstance(inputs, dict) and inputs.keys() == set(names):
            inputs = {name: inputs[name] for name in names}
        try:
            return self._answer(runners, inputs)
        except Exception as error:  # each runtime has errors of its own
            raise ParingError(f"{self.path} cannot take this input; it has {name_some(names)}: {error}") from error

    def task_with(self, metric: str | None) -> PluginConfig:
        """Return the settings of the file's task, with the metric that the user has asked for, if any."""
        return self.task.changed(metric=metric or self.task.metric)

    def rename_classes(self, names: Sequence[str]) -> None:
        if len(names) != len(self.classes):
            raise ParingError(f"data.classes has {len(names)} names, but {self.path} has {len(self.classes)} classes")
        self.classes = list(names)

    def score(self, scorer: Scorer, batches: Iterable[Batch]) -> Figures:
        """Return the scores on these batches, and the number of `samples`. Only one batch is held at a time."""
        to_run, to_score = tee(batches)  # the file takes its inputs from one copy, and the loop below reads the targets
        # A `Split` is the samples for a backend to run. These can be read only once, and their outputs are not cached.
        split = Split("test", lambda: to_run, keeps_outputs=False, divisible=False)
        (outputs,) = self.backend.outputs(split, self.artifact)  # an iterable that runs each batch when it is reached
        total: Any = 0.0  # the sum of the batches' statistics, from which the scorer computes its metrics
        samples = 0
        for output, (_, target) in zip(outputs, to_score, strict=True):
            total += scorer.statistics(output, target).cpu().double()
            samples += len(target)
        return {**scorer.scores(total), "samples": samples}
