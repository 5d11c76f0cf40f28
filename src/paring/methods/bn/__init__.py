"""`bn=auto` and `bn=reestimate`: measuring the batch norms' running statistics anew.

Both do so after pruning. `bn=reestimate` also does so when training has ended.
"""

from paring.callbacks.options import Keywords
from paring.config.schema import Config
from paring.plugins.method import Method
from paring.plugins.options import Options, option
from paring.plugins.registry import register


class BnOptions(Options):
    # A user cannot set these in the config. `_keywords` derives them from the methods that it chooses.
    after_pruning: bool = option(True, config=False)
    at_end: bool = option(False, config=False)


def _keywords(config: Config) -> Keywords | None:
    """Return the callback's keywords, which say when the statistics are re-estimated, or None if they never are."""
    # The sections "shrink" and "prune" remove channels, blocks or weights. Take those in which a method is chosen.
    pruning_steps = [config[group] for group in ("shrink", "prune") if config[group]["kind"] != "none"]
    # With `score=obs` and `refit`, pruning fits the remaining weights so that each output is as near as it can be to
    # the dense one. If no training follows, new statistics would only undo that.
    only_refitted = not config.trainer.max_epochs and all(
        step.get("score") == "obs" and step.get("refit") for step in pruning_steps
    )
    after_pruning = bool(pruning_steps) and not only_refitted
    at_end = config.bn.kind == "reestimate"
    return {"after_pruning": after_pruning, "at_end": at_end} if after_pruning or at_end else None


for _kind in ("auto", "reestimate"):
    register(Method("bn", _kind, BnOptions, f"{__name__}.callback.BNReestimation", training="none", keywords=_keywords))
