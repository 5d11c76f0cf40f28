"""The handler of the task `custom`, whose models are trained and scored by the user's own code."""

from collections.abc import Sequence

from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.errors import ParingError
from paring.layers.checkpoints import InputRecord
from paring.scoring.scorer import Scorer
from paring.system.files import PlainData
from paring.system.progress import Progress
from paring.system.user_code import instantiate
from paring.tasks.task import TaskHandler


class CustomHandler(TaskHandler):
    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        """Call the function that `task._target_` names, with the task's other keys, and return the scorer it gives.

        A run and `paring eval` call this for the loss and the metric.
        """
        spec = {"_target_": settings["_target_"], **settings.arguments}
        # "task" names the section in errors. The two keywords are passed only if the function takes them.
        scorer = instantiate(spec, "task", classes=list(classes), num_classes=len(classes))
        if not isinstance(scorer, Scorer):
            raise ParingError(f"task._target_ gave a {type(scorer).__name__}; return paring.CustomTask(loss, metric)")
        return scorer

    def load(self, config: Config, progress: Progress, started: InputRecord | None) -> Data:
        # A run calls this when it starts or resumes, to load the data that its config names.
        data = super().load(config, progress, started)
        data.task = {}  # the user's callable must get only the config's keys, and no settings from the data
        return data

    def purpose(self, data: Data) -> str:
        """Return the words that end the line which a run prints when it has loaded its data."""
        return ", for a custom task"

    def described(self, settings: PluginConfig, data: Data) -> PlainData:
        """Return the task's name alone, since its settings are the arguments of the user's code.

        A run calls this for the metadata that it stores in an exported file.
        """
        return {"kind": self.task.name}
