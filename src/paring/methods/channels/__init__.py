"""`shrink=channels` and `prune=channel`: removing whole channels, so that the model is really smaller.

The two are one method with the same options, offered in two sections of the config.
"""

from collections.abc import Callable
from typing import Any, Literal

from paring.callbacks.options import Scanning, ScanStep, grid_keywords, ranking_needs
from paring.errors import ParingError
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Share


class ChannelOptions(Scanning):
    goals = ("macs", "sparsity", "latency", "weights")  # the ways to say how much to remove, of which one is given
    usual_goal = 0.5  # the value of `macs` in a config that gives no goal

    macs: Share | None = option(None, doc="The share of the MACs (multiply-accumulates) to keep")
    sparsity: Share | None = option(None, doc="In place of `macs`: the share of each layer's channels to remove")
    latency: Share | None = option(
        None, doc="In place of `macs`: the time that the exported file should take, as a share of the uncut file's"
    )
    weights: Share | None = option(None, doc="In place of `macs`: the share of the layers' weights to keep")
    score: Literal["l1", "bn_scale", "taylor", "obs"] = option(
        "l1",
        doc="What ranks the channels. `obs`: the error that removing one leaves after a refit; `taylor`: the "
        "estimated change in the loss; `l1`: the L1 norm of its weights; `bn_scale`: its scale in the batch norms",
    )
    allocation: Literal["score", "uniform", "sensitivity"] = option(
        "score",
        doc="How the cut is shared among the layers. `score`: wherever the least score is lost for what is saved; "
        "`uniform`: the same share of each layer; `sensitivity`: by a scan that cuts each layer alone and "
        "measures the loss, which needs the goal `macs`",
    )
    refit: bool = option(
        False, doc="Refit the layers by least squares, so that the kept channels make up for the removed ones"
    )
    round_to: Count = option(8, doc="A layer that is cut keeps a multiple of this many channels")
    # With `keyword=float`, a caller in Python may pass any float, and not only those that the config takes.
    max_ratio: Share = option(0.9, doc="The largest share of its channels that a layer may lose", keyword=float)
    delta_rate: ScanStep = option(
        0.25,
        doc="With `allocation=sensitivity`, the step between the shares of a layer's channels that the scan removes",
        keyword=float,
    )
    # The rest are only keywords of the callback, and not keys of the config. `loss` is for the score `taylor`, and
    # `group` is the config's section. The last three say how the file is timed for the goal `latency`.
    loss: Callable[..., Any] | None = option(None, config=False)
    group: Literal["shrink", "prune"] = option("prune", config=False)
    runtime: str = option("cpu", config=False)
    latency_batch: Count = option(1, config=False)
    latency_threads: Count = option(1, config=False)

    def check(self, at: str, epochs: int | None) -> None:
        # `at` is the prefix of the keys in a message, such as "shrink.". `sensitivities` is the file of a saved scan.
        super().check(at, epochs)
        if self.macs is None and (self.sensitivities is not None or self.allocation == "sensitivity"):
            raise ParingError(f"a sensitivity plan needs a target in {at}macs")


# In both methods, `needs` maps what the task and the target must support to the setting that causes the need.
# "other sizes" means that they can take a model whose layers have changed their sizes. `keywords` gives the callback
# the settings that come from other sections of the config. It needs those of quantization, `grid_keywords`, since the
# goal `latency` times the file as it will ship. `exports` become public names, such as `paring.prune_channels`.
_CALLBACK = f"{__name__}.callback.ChannelPruning"
register(
    Method(
        "shrink",
        "channels",
        ChannelOptions,
        _CALLBACK,
        keywords=lambda config: {**grid_keywords(config), "group": "shrink"},
        exports=(f"{__name__}.planner.prune_channels", f"{__name__}.latency.Deployment"),
        needs=lambda config: {**ranking_needs(config, "shrink"), "other sizes": "shrink=channels"},
    )
)
register(
    Method(
        "prune",
        "channel",
        ChannelOptions,
        _CALLBACK,
        keywords=grid_keywords,
        needs=lambda config: {**ranking_needs(config), "other sizes": "prune=channel"},
    )
)
