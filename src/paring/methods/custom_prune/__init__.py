"""`prune=custom`: a pattern, a schedule or a callback of your own."""

from typing import Any

from paring.callbacks.options import Keywords, Scheduled, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


# `Scheduled` has the options that say when in the training the masks are updated.
class CustomPruneOptions(Scheduled):
    # With `keyword=Any`, a caller in Python may pass the object itself.
    target: str = option(
        doc="The import path of a function that returns a weight's mask, or of a `CompressionCallback`", keyword=Any
    )
    arguments: Keywords | None = option(None, config=False)  # further keywords that are passed to `target`


register(
    Method(
        "prune",
        "custom",
        CustomPruneOptions,
        f"{__name__}.callback.CustomPruning",
        rehearsal={},  # before a long run, the method is tried on one batch, with no option changed
        needs=ranking_needs,  # says what the task and the target must support
        one_shot=True,  # by default, a model that is compressed block by block is not trained
    )
)
