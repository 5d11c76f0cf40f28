"""The task `fidelity`, which needs no labels: a compressed model is scored by how close it stays to the dense one."""

from collections.abc import Sequence

from paring.config.schema import PluginConfig
from paring.errors import ParingError
from paring.inference.file import ShippedFile
from paring.plugins.registry import usual_task
from paring.tasks.imitation.handler import ImitationHandler


class FidelityHandler(ImitationHandler):
    def needs_run_folder(self, file: ShippedFile, words: Sequence[str]) -> bool:
        """Return whether the file must be compared with the dense model, which only the run's folder holds.

        The exception is a file that gives class scores, as its metric `top_class` shows. Labels can score that file,
        unless the user says with `data.label=null` that the data has none. `words` are the KEY=VALUE arguments of
        `paring eval`, which asks this before it loads any data.
        """
        return file.task.metric != "top_class" or "data.label=null" in words

    def eval_overrides(self, file: ShippedFile, words: Sequence[str]) -> list[str]:
        """Return the config overrides that name the labelled data, and switch `file.task` to classification.

        `paring eval` calls this only if `needs_run_folder` is false, that is, for a file of class scores that is to be
        scored against labels. It then builds the scorer from `file.task`.
        """
        overrides = super().eval_overrides(file, words)
        if not file.classes:
            raise ParingError(
                f"{file.path} was made without labels and gives no class scores, so labels cannot score it"
            )
        file.task = PluginConfig(kind=usual_task("class").name)  # the task for labels that are classes
        return overrides
