"""`prune=imp`: iterative magnitude pruning, in rounds that each prune a little more and then train again."""

from typing import Literal

from paring.callbacks.options import Restarting, ranking_needs
from paring.errors import ParingError
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Positive


class ImpOptions(Restarting):
    rounds: Count | None = option(
        None, doc="How many rounds prune. They share the training equally; null: one round for each epoch"
    )
    rewind: Literal["learning_rate", "weights", "none"] = option(
        "learning_rate",
        doc="What each round resets. `learning_rate`: the learning rate's schedule; `weights`: that schedule and the "
        "weights; `none`: neither",
    )
    fine_tuning_rate: Positive = option(
        0.01, doc="With `rewind=none`, the rounds train at this share of the initial learning rate"
    )

    def check(self, at: str, epochs: int | None) -> None:
        """Refuse options that cannot go together. `at` is the prefix of the keys in a message, such as "prune."."""
        super().check(at, epochs)
        # Both of these are options of `Restarting`. `control=shuffled` moves the last mask's zeros within each layer,
        # and `initial` is a file of the weights to go back to.
        if self.control == "shuffled" and self.rewind != "weights":
            raise ParingError(f"{at}control=shuffled needs {at}rewind=weights, since pruned weights have no value left")
        if self.initial is not None and self.rewind != "weights":
            raise ParingError(f"{at}initial is for {at}rewind=weights")


register(
    Method(
        "prune",
        "imp",
        ImpOptions,
        f"{__name__}.callback.IterativePruning",
        training="needed",  # the method acts only in a run that trains
        needs=ranking_needs,  # says what the task and the target must support for the chosen score and scope
    )
)
