"""What a compression method declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from paring.plugins.needs import Needs
from paring.plugins.options import Options

if TYPE_CHECKING:
    from paring.config.schema import Config, PluginConfig

GROUPS = ("resize", "shrink", "prune", "quant", "fold", "bn", "ema", "distill")  # the config's sections of methods


@dataclass(frozen=True)
class BlockSolver:
    """A method's own way to act on a model that is compressed block by block.

    `plan` is the import path of a function `(config, backend, work, context)`. It adds the method's part to `work`,
    which lists what is to be done to each layer.

    `covers` takes the method's section of the config, and returns whether the solver supports those options. If it does
    not, the method's callback is run on each block as if the block were a model.
    """

    plan: str
    covers: Callable[["PluginConfig"], bool] = lambda section: True


@dataclass(frozen=True)
class Method:
    """Describes the method that a user chooses with `group=kind`, as in `prune=obs`.

    `options` is the class that declares the method's keys in the config. The fields after it are these:
    - `callback` is a `CompressionCallback`, or its import path, so that a config can be checked without torch.
    - `training` is "needed" if the method acts in training only, and "helpful" if a run should train by default.
    - `keywords` takes the config, and returns the callback's keywords that follow from other sections. It returns None
      if the method has nothing to do.
    - `exports` are the import paths of further names for the `paring` namespace. A callback that is given by its path
      is offered there in any case.
    - `rehearsal` holds cheap options with which the method is tried on one batch before a long run. With None, the
      method is left out of that trial.
    - `needs` takes the config, and returns what the task and the target must support, each with the setting that causes
      the need.
    - `one_shot` concerns a large model, which is compressed one block at a time. If it is set, the method does not make
      such a model train by default, whatever `training` says.
    - `solver` acts on such a model in the callback's place.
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
