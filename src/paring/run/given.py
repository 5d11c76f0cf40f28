"""The workload of the live objects that are passed to `paring.compress`."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from paring import migrations
from paring.config.plugins import evident_task
from paring.config.schema import Config
from paring.data.batches import first_samples
from paring.graph.calls import copy_of
from paring.reports.terminal import Bars
from paring.run.workload import Workload
from paring.sources.digests import tensors_digest
from paring.sources.objects import Objects
from paring.system.digests import Digests
from paring.system.progress import Progress
from paring.tasks.choice import handler_of, require_labels_for, task_for_objects

_DIGEST_SAMPLES = 8  # the samples whose outputs show whether a model is the same one


@dataclass
class GivenSource:
    """Returns, when it is called, the workload (task, data and model) of the objects passed to `paring.compress`.

    It reads their data only once, since the data may be a generator.
    """

    objects: Objects
    folder: Path = Path()  # the run's folder
    old_digest: str | None = None
    """If an earlier release wrote `folder`, the digest by which it identified the model.

    This release cannot compute such a digest, so it passes it on unchanged. To check that the model is still the same,
    it compares the model with the one that the folder holds.
    """
    # These two cache what `__call__` and `results` return.
    workload: Workload | None = None
    digests: Digests | None = None

    def __call__(self, config: Config, progress: Progress, started: object = None) -> Workload:
        """Return the workload. `started` describes the data of a run that is resumed, and is not needed here."""
        if self.workload is None:
            # If the config does not show which task it is, a look at the model and the data decides.
            handler = handler_of((evident_task(config) or task_for_objects(self.objects, config)).name)
            data = handler.take(self.objects, config, progress)  # wraps the caller's data for this task
            require_labels_for(handler.task, data, config)
            self.workload = Workload(handler, data, self.build, self.objects.scorer)
        return self.workload

    def build(self, pretrained: bool) -> nn.Module:
        """Return a copy of the caller's model. The copy has the caller's weights, whatever `pretrained` says."""
        return copy_of(self.objects.model)

    def results(self, config: Config) -> Digests:
        """Return two digests: of the model's tensors, and of what the model and the scorer compute on a few samples.

        The key of the second digest includes the data's fingerprint, so that a change of data is not reported as a
        change of model.
        """
        if self.digests is None:
            workload = self(config, Bars(enabled=config.trainer.enable_progress_bar))
            batches = first_samples(workload.data.evaluation("val"), _DIGEST_SAMPLES)
            computed = workload.handler.digest(self.objects, batches)
            inherited: Digests = {}
            if self.old_digest is not None:
                migrations.require_same_model(self.folder, workload)
                inherited["model"] = self.old_digest
            self.digests = inherited | {
                "tensors": tensors_digest(self.objects.model),
                f"results on {workload.data.fingerprint}": computed,
            }
        return self.digests
