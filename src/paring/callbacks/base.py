"""What all compression callbacks share: their options, the model they act on, and Lightning's hooks.

Each callback runs one compression method, so the code also calls the callbacks "methods". A model's "recipe" is the
record of how it has been compressed, and with which settings. It is saved in each checkpoint.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, fields
from functools import partial
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from paring.callbacks.context import Context, context_from
from paring.callbacks.hosts import after_next, module_name, require_supported, share_buffers
from paring.callbacks.options import Keywords
from paring.callbacks.order import (
    Stage,
    begin,
    finish,
    follow_checkpoint,
    forget_changed,
    own_randomness,
    shared_options,
)
from paring.errors import ParingError, warn
from paring.graph.channels.edits import snapshot
from paring.graph.inputs import Inputs
from paring.graph.trees import first_tensor, map_tensors
from paring.layers.adoption import uncompiled
from paring.layers.checkpoints import apply_recipe, require_same_structure, section_for
from paring.layers.recipe import Recipe, child_path, recipe_of
from paring.migrations import pickled_options
from paring.plugins.options import Options

Declared = TypeVar("Declared", bound=Options)
SavedState = dict[str, Any]
"""A checkpoint or a part of one, such as a callback's: tensors and plain data."""
_SHARED_KEYWORDS = ("module", "inputs", "data", "samples")
Settings = dict[str, str]
"""A callback's options or arguments by name, each as text."""
# Writes a value as JSON. A function or a class is written as its name, and any other object as the name of its type.
_as_text = partial(json.dumps, default=lambda value: getattr(value, "__name__", type(value).__name__))


def _as_settings(options: Options | type[Options]) -> Settings:
    """Return the options as text. For a class of options, these are its defaults.

    The option `group` of channel pruning, which says whether it runs as `shrink` or as `prune`, is left out.
    """
    return {f.name: _as_text(getattr(options, f.name, MISSING)) for f in fields(options) if f.name != "group"}


class CompressionCallback(Callback, Generic[Declared]):
    """Runs a method. Subclasses do one-off work in `apply` and `finish`, and the rest in Lightning's hooks.

    `declared` is the class of the method's options. Each of its fields is a keyword of the callback, and `options`
    holds their values. Every callback also takes these keywords:

    module   the attribute of the LightningModule to compress; by default its only child that has layers,
             or else the whole LightningModule
    inputs   maps a batch to the model's input (a tensor, or a tuple of arguments); by default, what the
             module's `training_step` is seen to pass
    data     batches for calibration; by default the first `samples` samples of the training loader
    """

    stage: Stage  # the method's place in the order in which the methods act
    model: nn.Module
    context: Context
    options: Declared
    arguments_given: Settings  # see `__new__`
    declared: ClassVar[type[Options]] = Options
    positional: ClassVar[tuple[str, ...]] = ()
    """The options that may be given without their names."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # `inspect` and `help` read `__signature__`. It lets them show the options, which `__init__` takes as keywords.
        has_own_init = cls.__init__ is not CompressionCallback.__init__
        cls.__signature__ = None if has_own_init else cls._signature()  # type: ignore[attr-defined]

    @classmethod
    def _signature(cls) -> Signature:
        """Return the constructor's signature, which consists of the declared options and the shared keywords."""
        defaults = {f.name: Parameter.empty if f.default is MISSING else f.default for f in fields(cls.declared)}
        parameters = []
        for name in cls.positional:
            if name in defaults:
                parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.pop(name)))
        for name, default in (defaults | dict.fromkeys(_SHARED_KEYWORDS)).items():
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
        return Signature(parameters)

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        """Record the plain arguments of a subclass that has its own `__init__`, since `options` will not hold them."""
        callback = super().__new__(cls)
        callback.arguments_given = {}
        if cls.__init__ is not CompressionCallback.__init__:
            # A positional argument is recorded under its index.
            for key, value in (*enumerate(args), *keywords.items()):
                if key != "data" and isinstance(value, int | float | str | list | tuple | dict):
                    callback.arguments_given[str(key)] = repr(value)
        return callback

    def __init__(
        self,
        *args: Any,
        module: str | None = None,
        inputs: Callable[[Any], Inputs] | None = None,
        data: Iterable[Any] | None = None,
        samples: int | None = None,
        **keywords: Any,
    ) -> None:
        # These four hold for all of a trainer's compression callbacks, whichever of them they are given to.
        self.shared: Keywords = {"module": module, "inputs": inputs, "data": data, "samples": samples}
        by_name = self._signature().bind(*args, **keywords).arguments
        self.options = cast(Declared, self.declared.from_keywords(type(self).__name__, by_name))
        self.prepare()

    if not TYPE_CHECKING:  # an option also reads and writes as an attribute, as in `distillation.alpha = 0.5`

        def __getattr__(self, name: str) -> Any:
            # `options` is missing while the callback is being built or unpickled.
            if name not in self.declared.__dataclass_fields__ or "options" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self.options, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in self.declared.__dataclass_fields__ and "options" in vars(self):
                super().__setattr__("options", self.options.changed(name, value))  # a copy with the new value
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A callback that the first release pickled has its options as loose attributes, so they are gathered here.
        if not isinstance(state.get("options"), Options) and fields(self.declared):
            state = {**state, "options": pickled_options(state, self.declared, type(self).__name__)}
        vars(self).update(state)

    @property
    def settings(self) -> Settings:
        """Return the options as text, to tell whether a model was made with these."""
        return self.arguments_given | _as_settings(self.options)

    def has_settings(self, stored: Settings) -> bool:
        """Return whether `stored` equals this callback's settings. An option that it lacks counts as the default."""
        return {**_as_settings(self.declared), **stored} == self.settings

    def keywords(self, *names: str) -> Keywords:
        """Return these options by name, to hand on to a function."""
        return {name: getattr(self.options, name) for name in names}

    def prepare(self) -> None:
        """Set up the callback's own state. The options are there, and the model is not yet."""

    def attach(self, model: nn.Module, context: Context) -> None:
        """Take the model and the context. This is called in every process, whether the model is fresh or restored."""
        self.model = model
        self.context = context

    def apply(self) -> None:
        """Change the model, once, before training."""

    def explains_model(self) -> bool:
        """Return whether this callback's settings could have produced the model as it is.

        This is asked when a fit starts, and only if this method has acted on the model before and the model's file does
        not record with which settings. False makes `apply` run again.
        """
        return True

    def finish(self) -> None:
        """Change the model, once, after training."""

    def adjust_loss(self, loss: Tensor, output: Any, inputs: Inputs) -> Tensor:
        """Return the loss of a training step, with this method's term added.

        Paring's commands call this. In a Trainer of your own, your `training_step` may call it.
        """
        return loss

    def why_not_compiled(self) -> str | None:
        """Return the reason for which this method's training step cannot go through `torch.compile`, or None.

        A run asks this before it compiles the training step, and leaves the step uncompiled if it gets a reason.
        """
        return None

    def cycles(self, epochs: int) -> int:
        """Return how many times this method runs through the learning rate's schedule in a training of `epochs`."""
        return 1

    def settled(self, trainer: Trainer) -> bool:
        """Return whether the model is as compressed as this method will make it.

        This is asked after each validation, since early stopping and the choice of the best weights wait for it.
        """
        return True

    def _warn_unchecked(self) -> None:
        """Warn that this method is skipped, although its earlier settings could not be compared with these."""
        name = type(self).__name__
        warn(f"{name} does not act: it has acted on this model before, with settings that its file does not hold")

    def _is_first(self, trainer: Trainer) -> bool:
        """Return whether this is the first compression callback, which does the shared work for all of them."""
        return methods_of(trainer)[0] is self

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This arranges for all the methods to begin right after the module's own `setup`, which Lightning calls later.
        # `stage` is Lightning's, such as "fit" or "test", and has nothing to do with `self.stage`.
        if not self._is_first(trainer):
            return
        require_supported(trainer)
        # The LightningModule of Paring's own runs sets `finishes_with_fit` to False, since there the run itself calls
        # `begin` and `finish`. A callback has a `context` once it has been attached to the model.
        if not getattr(pl_module, "finishes_with_fit", True) and hasattr(self, "context"):
            return
        methods = methods_of(trainer)
        shared = shared_options(methods)  # `module`, `inputs`, `data` and `samples`

        def after_setup(**_: object) -> None:
            """Find the model, which the module's own `setup` may have built, and begin or restore its compression."""
            if is_overridden("configure_model", pl_module):
                pl_module.configure_model()  # Lightning requires that this can safely be called again
            model = uncompiled(pl_module.get_submodule(module_name(pl_module, shared.get("module"))))
            context = context_from(trainer, pl_module, model, shared)
            if stage == "fit":
                # A method that has acted on this model with other settings is marked as not applied, and so acts again.
                forget_changed(methods, model.to(trainer.strategy.root_device), context)
                # If a checkpoint is loaded next and has another structure, `follow_checkpoint` calls `undo` to make the
                # model dense again, and rebuilds it from the stored recipe. A model that came compressed has no `undo`.
                undo = None if "layers" in recipe_of(model) else snapshot(list(model.modules()))
                with own_randomness():  # seeded alike on all ranks, and apart from training's random numbers
                    begin(methods, model, context)  # calls each method's `attach`, and its `apply` where that is due
                after_next(
                    pl_module,
                    "on_load_checkpoint",
                    lambda saved: follow_checkpoint(methods, model, _recipe_in(saved), undo),
                )
                return
            for method in methods:  # only `fit` compresses; otherwise a checkpoint gives the structure
                method.attach(model, context)
            after_next(pl_module, "on_load_checkpoint", lambda saved: apply_recipe(model, _recipe_in(saved)))

        after_next(pl_module, "setup", after_setup)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_first(trainer) and stage != "fit":
            vars(pl_module).pop("on_load_checkpoint", None)  # the wrapper from `setup`, if no checkpoint was loaded
            if not recipe_of(self.model).get("applied"):
                warn(f"{stage} ran on the dense model: it is compressed by fit, with max_epochs=0 if need be")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_first(trainer):
            vars(pl_module).pop("on_load_checkpoint", None)  # the wrapper from `setup`, if no checkpoint was loaded
            share_buffers(self.model, trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        # DDP copies rank 0's buffers only before a forward pass, so the ranks would differ at the end of each step.
        if self._is_first(trainer):
            share_buffers(self.model, trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_first(trainer) and getattr(pl_module, "finishes_with_fit", True):
            with own_randomness():
                finish(methods_of(trainer))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: SavedState) -> None:
        path = next(name for name, module in pl_module.named_modules() if module is self.model)
        # Store the recipe. `child_path` gives the prefix of the model's keys in the state dict, such as "model.".
        checkpoint.setdefault("paring", {}).update(section_for(self.model, child_path(path, "")))
        example = vars(self.context).get("example")  # reading the cached property itself would load a batch
        if example is not None:  # for `paring export`
            checkpoint["paring"].setdefault("input", _form_of_input(example))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: SavedState) -> None:
        if self._is_first(trainer):
            require_same_structure(recipe_of(self.model), _recipe_in(checkpoint))
        # Of the methods that remove parts of the model, a resumed fit checks whether the options have changed.
        if self.stage in (Stage.RESIZE, Stage.DEPTH, Stage.SHRINK, Stage.PRUNE) and trainer.state.fn == "fit":
            # The option `decay` of the pruning method SR-STE acts at every step, so a new value does take effect.
            differing = [key for key in self.changed_since(_recipe_in(checkpoint)) if key != "decay"]
            self.resume_despite(differing)

    def changed_since(self, recipe: Recipe) -> list[str]:
        # Return the names of the options whose values differ from those in the recipe. An option that the recipe lacks
        # counts as unchanged. `state_key` is Lightning's name for this callback.
        stored = recipe.get("settings", {}).get(self.state_key, {})
        return [key for key, value in self.settings.items() if stored.get(key, value) != value]

    def resume_despite(self, differing: Sequence[str]) -> None:
        # This is called when a fit resumes from a checkpoint, and refuses that if any options have changed. A subclass
        # that can use new values overrides it.
        if differing:
            raise ParingError(
                f"{type(self).__name__} made the checkpoint with other {', '.join(differing)}, so new values would "
                "have no effect. Resume with its own, or call paring.load and start a new fit."
            )


CompressionCallback.__signature__ = CompressionCallback._signature()  # type: ignore[attr-defined]
AnyMethod = CompressionCallback[Any]


def _form_of_input(example: Inputs) -> SavedState:
    """Return the shapes and types of the input, with none of its data.

    The result is empty if the input holds anything that `torch.load(weights_only=True)` could not read.
    """
    if isinstance(example, Tensor) and example.is_floating_point():
        return {"shape": list(example.shape[1:])}
    # Boolean tensors are filled with True, and all others with zeros.
    blank = map_tensors(lambda _, x: torch.full(x.shape, x.dtype == torch.bool, dtype=x.dtype), example)
    leaves, containers = tree_flatten(blank)
    # A safe load would fail on a named tuple, or on a leaf of any other type than these.
    if "namedtuple" in str(containers) or not all(isinstance(x, Tensor | int | float | str | None) for x in leaves):
        return {}
    return {"shape": list(first_tensor(example).shape[1:]), "example": blank}


def _recipe_in(checkpoint: SavedState) -> Recipe:
    recipe: Recipe = checkpoint.get("paring", {}).get("recipe", {})
    return recipe


def methods_of(trainer: Trainer) -> list[AnyMethod]:
    """Return the trainer's compression callbacks, in the order in which they are listed."""
    return [c for c in trainer.callbacks if isinstance(c, CompressionCallback)]  # type: ignore[attr-defined]
