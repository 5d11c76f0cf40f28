"""`prune=asp`: N:M masks that stay fixed."""

from paring.callbacks.options import Patterned, Scored
from paring.plugins.options import option
from paring.plugins.registry import Method, register


class AspOptions(Patterned, Scored):
    refit: bool = option(False, doc="Choose the masks, and correct the kept weights, with a short `prune=obs`")


register(Method("prune", "asp", AspOptions, f"{__name__}.callback.ASP", rehearsal={"permute": False, "refit": False}))
