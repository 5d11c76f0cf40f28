"""`fold=fast`, `exact` and `auto`: merging batch norms into the layers before them, already during training.

`fast` runs one conv and lets the norm normalise its output. `exact` takes the batch's statistics from a second,
unquantized conv. `auto` is `fast` in a run that quantizes, and otherwise does nothing.
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from paring.callbacks.options import Keywords
from paring.config.schema import Config
from paring.plugins.method import Method
from paring.plugins.options import Options, option
from paring.plugins.registry import register
from paring.plugins.values import Name, Whole, mapping_or_file


class FoldOptions(Options):
    freeze_bn_delay: Whole | Literal["auto"] | None = option(
        "auto",
        doc="The optimizer step at which the norms' statistics freeze; `auto`: after four fifths of the training; "
        "null: never",
    )
    pairs: Annotated[dict[Name, Name], BeforeValidator(mapping_or_file)] | None = option(
        None,
        doc="More pairs to fold than Paring finds by itself, as a map from convs' names to their batch norms' names",
    )
    mode: Literal["fast", "exact"] = option("fast", config=False)  # a config chooses this with `fold=`


def _when_quantizing(config: Config) -> Keywords | None:
    """Return None, which switches `fold=auto` off, unless the run quantizes. Otherwise it needs no further keywords."""
    return None if config.quant.kind == "none" else {}


_CALLBACK = f"{__name__}.callback.BNFolding"
# With `training="none"`, this method is no reason for a run to train.
register(Method("fold", "auto", FoldOptions, _CALLBACK, training="none", keywords=_when_quantizing))
# `needs` says that these two need the whole model at once, and names the setting that an error message should blame.
register(Method("fold", "fast", FoldOptions, _CALLBACK, needs=lambda config: {"whole model": "fold=fast"}))
register(
    Method(
        "fold",
        "exact",
        FoldOptions,
        _CALLBACK,
        keywords=lambda config: {"mode": "exact"},
        rehearsal={},  # it is tried on one batch before a long run, with its options unchanged
        needs=lambda config: {"whole model": "fold=exact"},
    )
)
