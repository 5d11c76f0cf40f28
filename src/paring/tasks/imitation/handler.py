"""The base handler of the tasks that score a model against the dense one."""

from collections.abc import Sequence

from paring.config.schema import PluginConfig
from paring.data.batches import Data
from paring.errors import ParingError
from paring.scoring.scorer import Scorer
from paring.tasks.imitation.outputs import float_outputs, parts_of, suitable_metric, token_mask, without_padding
from paring.tasks.imitation.scorer import ImitationScorer
from paring.tasks.imitation.targets import DenseOutputs
from paring.tasks.task import Builder, DenseLoader, TaskHandler


class ImitationHandler(TaskHandler):
    """Makes the dense model's outputs the data's targets, and chooses the metric that suits those outputs."""

    scorer_class = ImitationScorer

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        return self.scorer_class(settings.metric, settings.parts or ())

    def complete(self, settings: PluginConfig, data: Data, dense: DenseLoader, build: Builder) -> Data:
        """Return the data with the dense model's outputs as its targets.

        The data also gets the metric in its `task`, and the outputs' parts in its `live`. Both later become part of the
        `settings` that `scorer` gets. `task` is for plain values, and `live` for Python objects that cannot be stored.

        A run calls this when it has loaded its data, before it compresses.
        """
        imitated = DenseOutputs(data, dense())  # `dense()` loads the trained model from before compression
        sample = imitated.sample()  # a few batches, each as its inputs and the dense model's output
        # For each batch of the sample, the list of the model's floating-point outputs.
        outputs = [without_padding(float_outputs(output), token_mask(inputs)) for inputs, output in sample]
        if not outputs[0]:
            raise ParingError("without labels, the model must give floating-point outputs to compare")
        inputs, output = sample[-1]  # any one batch shows the outputs' names, and whether the inputs are texts
        first_outputs = [batch[0] for batch in outputs]
        metric = settings.metric or suitable_metric(imitated.dense, inputs, output, first_outputs, len(data.classes))
        imitated.task = {**data.task, "metric": metric}
        # A part is one output, or a run of its channels, whose error is measured against its own variance.
        imitated.live = {"parts": parts_of(outputs, metric, by_token=token_mask(inputs) is not None)}
        return imitated
