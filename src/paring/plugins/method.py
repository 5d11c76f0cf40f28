"""What a compression method declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from paring.plugins.needs import Needs
from paring.plugins.options import Options

if TYPE_CHECKING:
    from paring.config.schema import Config, PluginConfig

GROUPS = ("resize", "shrink", "prune", "quant", "fold", "bn", "ema", "distill")


@dataclass(frozen=True)
class BlockSolver:
    """A method's own way to act on a model that is compressed block by block.

    `plan` is the import path of a function `(config, backend, work, context)`, which adds the method's part to `work`.
    `covers` tells whether it has the options that the section sets. If not, the callback gets each block as its model.
    """

    plan: str
    covers: Callable[["PluginConfig"], bool] = lambda section: True


@dataclass(frozen=True)
class Method:
    """What `group=kind` stands for.

    `callback` is a `CompressionCallback`, or its import path, so that a config can be checked without torch.
    `training` is "needed" if it acts in training only, and "helpful" if a run should train by default.
    `keywords` gives those that follow from the rest of the config, or None where the method has nothing to do.
    `exports` are import paths of what the `paring` namespace offers, besides a callback that is given by its path.
    `rehearsal` are cheap options with which it is tried on one batch before a long run, or None to leave it out then.
    `needs` gives what the task and the target must support, each with the setting that causes it.
    `one_shot` says that a model which goes block by block is not trained by default, although training is helpful.
    `solver` takes the callback's place for such a model.
    """

    group: str
    kind: str
    options: type[Options]
    callback: str | Callable[..., Any]
    training: Literal["needed", "helpful", "none"] = "helpful"
    keywords: Callable[["Config"], Mapping[str, Any] | None] = lambda config: {}
    exports: tuple[str, ...] = ()
    rehearsal: Mapping[str, Any] | None = None
    needs: Needs = lambda config: {}
    one_shot: bool = False
    solver: BlockSolver | None = None

    @property
    def home(self) -> str:
        """The module that defines the method."""
        return self.options.__module__
