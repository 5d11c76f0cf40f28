"""`shrink=channels` and `prune=channel`: a model that is really smaller."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from paring.callbacks.options import Scanning, scan_size
from paring.errors import ParingError
from paring.options import option
from paring.registry import Method, register
from paring.values import Count, Share


class ChannelOptions(Scanning):
    goals, usual_goal = ("macs", "sparsity"), 0.5

    macs: Share | None = option(None, doc="The share of the MACs that is left")
    sparsity: Share | None = option(None, doc="Or: the share of each layer's channels that goes")
    score: Literal["l1", "bn_scale", "taylor"] = option(
        "l1", doc="`l1`, `bn_scale`, or `taylor`: the change in the loss"
    )
    allocation: Literal["score", "uniform", "sensitivity"] = option(
        "score", doc="Of `macs`: least `score` lost for each MAC, `uniform`, or by a filter scan (`sensitivity`)"
    )
    refit: bool = option(False, doc="Least squares moves the work of the removed channels onto the others")
    round_to: Count = option(8, doc="Widths stay multiples of this")
    max_ratio: Share = option(0.9, doc="The most that a layer loses", keyword=float)
    delta_rate: Annotated[float, Field(ge=0.005, lt=1)] = option(0.25, doc="The step of the scan", keyword=float)
    loss: Callable[..., Any] | None = option(None, config=False)
    group: Literal["shrink", "prune"] = option("prune", config=False)

    def check(self, at: str, epochs: int | None) -> None:
        super().check(at, epochs)
        if self.macs is None and (self.sensitivities is not None or self.allocation == "sensitivity"):
            raise ParingError(f"a sensitivity plan needs a target in {at}macs; sparsity cuts every layer alike")


def _as_a_step(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**scan_size(config), "group": "shrink"}


_CALLBACK, _FUNCTION = f"{__name__}.callback.ChannelPruning", f"{__name__}.planner.prune_channels"
register(Method("shrink", "channels", ChannelOptions, _CALLBACK, keywords=_as_a_step, exports=(_FUNCTION,)))
register(Method("prune", "channel", ChannelOptions, _CALLBACK, keywords=scan_size))
