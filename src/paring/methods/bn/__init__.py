"""`bn=auto` and `bn=reestimate`: batch-norm statistics estimated anew."""

from paring.callbacks.options import Keywords
from paring.config.schema import Config
from paring.plugins.method import Method
from paring.plugins.options import Options, option
from paring.plugins.registry import register


class BnOptions(Options):
    after_pruning: bool = option(True, config=False)
    at_end: bool = option(False, config=False)


def _when(config: Config) -> Keywords | None:
    """Return the callback's keywords, which say when the statistics are re-estimated, or None if they never are."""
    steps = [config[group] for group in ("shrink", "prune") if config[group]["kind"] != "none"]
    # A refit leaves each output as near as it can be to the dense one, and new statistics would undo that.
    refits = not config.trainer.max_epochs and all(step.get("score") == "obs" and step.get("refit") for step in steps)
    pruned = bool(steps) and not refits
    at_end = config.bn.kind == "reestimate"
    return {"after_pruning": pruned, "at_end": at_end} if pruned or at_end else None


for _kind in ("auto", "reestimate"):
    register(Method("bn", _kind, BnOptions, f"{__name__}.callback.BNReestimation", training="none", keywords=_when))
