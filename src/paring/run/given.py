"""The workload of the live objects that are passed to `paring.compress`."""

from dataclasses import dataclass

from torch import nn

from paring.config.plugins import evident_task
from paring.config.schema import Config
from paring.data.batches import first_samples
from paring.graph.calls import copy_of
from paring.plugins.task import Task
from paring.reports.terminal import Bars
from paring.run.workload import Workload
from paring.sources.digests import tensors_digest
from paring.sources.objects import Objects
from paring.system.progress import Progress
from paring.tasks.choice import handler_of, require_labels_for, task_for_objects

_DIGEST_SAMPLES = 8  # the samples whose outputs show whether a model is the same one


@dataclass
class GivenSource:
    """The `Source` for the objects that were passed to `paring.compress`.

    It reads their data only once, since the data may be a generator.
    """

    objects: Objects
    workload: Workload | None = None
    digests: dict[str, str] | None = None

    def __call__(self, config: Config, progress: Progress, started: object = None) -> Workload:
        if self.workload is None:
            handler = handler_of((evident_task(config) or self.task_for(config)).name)
            data = handler.take(self.objects, config, progress)
            require_labels_for(handler.task, data, config)
            self.workload = Workload(handler, data, self.build, self.objects.scorer)
        return self.workload

    def task_for(self, config: Config) -> Task:
        return task_for_objects(self.objects, config)

    def build(self, pretrained: bool) -> nn.Module:
        """Return a copy of the caller's model. The copy has the caller's weights, whatever `pretrained` says."""
        return copy_of(self.objects.model)

    def results(self, config: Config) -> dict[str, str]:
        """Return two digests: of the model's tensors, and of what the model and the scorer compute on a few samples.

        The key of the second digest includes the data's fingerprint, so that a change of data is not reported as a
        change of model.
        """
        if self.digests is None:
            workload = self(config, Bars(enabled=config.trainer.enable_progress_bar))
            batch = next(first_samples(workload.data.evaluation("val"), _DIGEST_SAMPLES))
            computed = workload.handler.digest(self.objects, batch)
            self.digests = {
                "tensors": tensors_digest(self.objects.model),
                f"results on {workload.data.fingerprint}": computed,
            }
        return self.digests
