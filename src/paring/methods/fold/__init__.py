"""`fold=fast`, `exact` and `auto`: batch norms folded while training."""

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
        "auto", doc="Optimizer steps until the statistics freeze; `auto`: the last fifth is frozen; null: never"
    )
    pairs: Annotated[dict[Name, Name], BeforeValidator(mapping_or_file)] | None = option(
        None, doc="A map from convs to their norms, besides those that are found"
    )
    mode: Literal["fast", "exact"] = option("fast", config=False)


def _when_quantizing(config: Config) -> Keywords | None:
    return None if config.quant.kind == "none" else {}


_CALLBACK = f"{__name__}.callback.BNFolding"
register(Method("fold", "auto", FoldOptions, _CALLBACK, training="none", keywords=_when_quantizing))
register(Method("fold", "fast", FoldOptions, _CALLBACK, needs=lambda config: {"whole model": "fold=fast"}))
register(
    Method(
        "fold",
        "exact",
        FoldOptions,
        _CALLBACK,
        keywords=lambda config: {"mode": "exact"},
        rehearsal={},
        needs=lambda config: {"whole model": "fold=exact"},
    )
)
