"""`prune=srste`: N:M masks that move."""

from paring.callbacks.options import Patterned, Scored, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import NotNegative


class SrsteOptions(Patterned, Scored):
    decay: NotNegative = option(2e-4, doc="Times the weight, added to the gradient of each pruned weight")


register(Method("prune", "srste", SrsteOptions, f"{__name__}.callback.SRSTE", training="needed", needs=ranking_needs))
