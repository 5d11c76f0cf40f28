"""The options that several methods share.

A method is one way to compress a model. Its options are set in a section of a config, or as keywords of its callback in
Python. A scan measures each layer's sensitivity, by scoring the model with one layer at a time compressed.

In `option(...)`, `doc` is the option's line in the documentation. With `config=False`, the option can be given in
Python only. `keyword` is the type that it has in Python, if that differs from its type in a config.

In each `check(at, epochs)`, `at` goes before the keys in a message, such as "prune.", and `epochs` is the length of the
training. For options that are given in Python, `at` is empty and `epochs` is None.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from paring.config.schema import Config, PluginConfig
from paring.config.schemes import Scheme
from paring.errors import ParingError
from paring.plugins.method import BlockSolver
from paring.plugins.needs import Need
from paring.plugins.options import Options, option
from paring.plugins.registry import TARGETS
from paring.plugins.values import (
    Bits,
    Count,
    File,
    LayerTypes,
    Name,
    Names,
    NotNegative,
    Positive,
    Sparsity,
    Unit,
    Whole,
    mapping_or_file,
)

Keywords = dict[str, Any]
"""Keyword arguments of a compression callback."""
_SCORES = ("magnitude", "wanda", "random", "lamp", "snip", "taylor", "synflow", "movement")
_SCORE_DOC = "What ranks single weights: [a built-in score](../research.md#scores), or `module.function`"
SCOPE_DOC = (
    "`global` ranks the weights of all layers together; `uniform` gives every layer the same sparsity; "
    "`erk` (Erdős-Rényi-Kernel) leaves small layers denser than large ones"
)


def _known_score(name: str) -> str:
    if name not in _SCORES and not re.search(r"\w[.:]\w", name):  # the pattern finds an import path
        raise ValueError(f"it must be module.function, or one of: {', '.join(_SCORES)}")
    return name


ScoreName = Annotated[str, AfterValidator(_known_score)]
ScanStep = Annotated[float, Field(ge=0.005, lt=1)]
"""The step between the sparsities that a scan tries."""
Sharing = Literal["global", "uniform", "erk"]  # the values of `scope`: how the sparsity is shared among the layers


class Selecting(Options):
    """Declares the option that leaves layers out by name."""

    exclude: Names = option((), doc="The layers to leave out, as globs of whole names, or as `@first` and `@last`")


class Typed(Selecting):
    """Adds the option that selects layers by type."""

    layer_types: LayerTypes = option(
        None,
        doc="The types of layer to prune, such as `Conv2d`, `Linear` or `LSTM`; null: all but `Embedding`",
        keyword=Any,
    )


class Scored(Options):
    """Declares the score that ranks single weights."""

    score: ScoreName = option("magnitude", doc=_SCORE_DOC, keyword=Any)


class Scanning(Selecting):
    """Declares the options of a method that plans from a sensitivity scan."""

    sensitivities: File | None = option(
        None, doc="The file of a saved sensitivity scan to plan from, in place of a new scan"
    )
    validation_samples: Count = option(1000, config=False)


class Scheduled(Typed):
    """Declares the part of the training in which masks are updated."""

    start_epoch: NotNegative = option(0, doc="The epoch at which the updates of the masks begin")
    end_epoch: Positive | None = option(
        None, doc="The epoch at which the updates end; null: three quarters of the way from `start_epoch` to the end"
    )
    mini_batch_pruning_frequency: Count = option(
        10, doc="The number of optimizer steps between two updates of the masks"
    )

    def check(self, at: str, epochs: int | None) -> None:
        super().check(at, epochs)
        if self.end_epoch is not None and self.end_epoch <= self.start_epoch:
            raise ParingError(f"{at}end_epoch={self.end_epoch} must be above {at}start_epoch={self.start_epoch}")
        if epochs and epochs <= self.start_epoch:
            raise ParingError(f"{at}start_epoch={self.start_epoch} must be below trainer.max_epochs={epochs}")


class ByRank(Scheduled, Scored):
    """Declares the options of the methods that remove the weights of lowest score."""

    sparsity: Sparsity | None = option(None, doc="The share of the weights that are pruned")
    ratios: Annotated[dict[Name, Sparsity], BeforeValidator(mapping_or_file)] | None = option(
        None,
        doc="In place of `sparsity`: a map from globs of layer names to sparsities, or a YAML or JSON file of that map",
    )
    # In place of a sparsity, `threshold` prunes the weights whose score is below it.
    threshold: Positive | None = option(None, config=False)
    # This is the sparsity from which gradual pruning starts.
    initial_sparsity: Sparsity | None = option(None, config=False)
    scope: Sharing = option("global", doc=SCOPE_DOC)
    block: Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=2, max_length=2)] = option(
        (1, 1), doc="Prune whole blocks of this many [output, input] channels, ranked by their mean score"
    )
    regrow: bool = option(
        False, doc="Let pruned weights grow back: each update but the last sets them to zero without masking them"
    )

    @classmethod
    def from_keywords(cls, owner: str, keywords: Mapping[str, Any]) -> Self:
        # In Python, `sparsity` may be a map from globs to sparsities, which is stored as `ratios`.
        if isinstance(keywords.get("sparsity"), Mapping):
            keywords = {**keywords, "sparsity": None, "ratios": keywords["sparsity"]}
        return super().from_keywords(owner, keywords)

    def changed(self, name: str, value: Any) -> Self:
        # This returns a copy with one option changed.
        if name != "sparsity":
            return super().changed(name, value)
        # `sparsity` and `ratios` exclude each other, so both are set.
        if isinstance(value, Mapping):
            return replace(self, sparsity=None, ratios=dict(value))
        return replace(self, sparsity=value, ratios=None)

    def check(self, at: str, epochs: int | None) -> None:
        super().check(at, epochs)
        if self.initial_sparsity is not None and self.threshold is not None:
            raise ParingError("gradual pruning needs a sparsity, not a threshold")


class Restarting(Typed, Scored):
    """Declares the options of the methods that go back to the weights from which the model was trained."""

    sparsity: Sparsity = option(0.8, doc="The share of the weights that are pruned")
    scope: Sharing = option("global", doc=SCOPE_DOC)
    initial: File | None = option(
        None, doc="A file of the weights to go back to; null: those from which the baseline was trained"
    )
    control: Literal["none", "shuffled", "reinitialized"] = option(
        "none",
        doc="A control experiment. `shuffled` moves the final masks' zeros at random within each layer; "
        "`reinitialized` trains the final masks from new random weights",
    )


class Patterned(Typed):
    """Declares the options of the N:M methods, which keep `n` weights in each group of `m`."""

    n: Count = option(2, doc="How many weights are kept in each group of `m`")
    m: Annotated[int, Field(ge=2, le=256)] = option(4, doc="How many input channels form a group", keyword=int)
    mask_algo: Literal["mask_1d", "mask_2d_greedy", "mask_2d_best"] = option(
        "mask_1d",
        doc="How the kept weights are chosen: `mask_1d`, `mask_2d_greedy` or `mask_2d_best`; see [ASP](asp.md)",
    )
    permute: bool = option(False, doc="First reorder the channels, so that the masks keep more of the large weights")

    def check(self, at: str, epochs: int | None) -> None:
        if self.n >= self.m:
            raise ParingError(f"{at}n={self.n} is the number kept, so it must be below {at}m={self.m}")
        if self.mask_algo == "mask_2d_best" and self.m > 4:
            raise ParingError(f"{at}mask_algo=mask_2d_best needs {at}m <= 4. Valid above: mask_1d, mask_2d_greedy")


def _weights_have_bits(entry: dict[str, int | None]) -> dict[str, int | None]:
    if entry.get("weight_bits", 8) is None:  # the key may be absent, but not null
        raise ValueError("weight_bits cannot be null; exclude the layer to leave it float")
    return entry


# Maps globs of layer names to their bits, as in {"fc*": {"weight_bits": 4, "activation_bits": None}}.
Widths = dict[
    Name, Annotated[dict[Literal["weight_bits", "activation_bits"], Bits | None], AfterValidator(_weights_have_bits)]
]
RangeMethod = Literal["minmax", "percentile", "mse", "relative"]


def _share_or_bytes(budget: float) -> float:
    if not (0 < budget <= 1 or budget >= 1000):
        raise ValueError("it must be a share of the dense file up to 1, or a number of bytes from 1000")
    return budget


class Grids(Selecting):
    """Declares the options of the quantization methods."""

    format: Annotated[str, BeforeValidator(lambda name: str(name).lower())] = option(
        "int",
        doc="The number format: `int`, or another that [the target](../export.md) runs, such as `fp8` (E4M3) or a "
        "GGML type",
    )
    weight_bits: Bits = option(
        8,
        doc="The bits of a weight, from 2 to 16. [With 7](../export.md#why-7-bits), the fastest int8 kernels cannot "
        "overflow on any x86 processor",
    )
    activation_bits: Bits | None = option(
        8, doc="The bits of an activation, from 2 to 16; null: only the weights are quantized"
    )
    activation_grid: Literal["auto", "symmetric", "asymmetric"] = option(
        "symmetric",
        doc="`asymmetric` gives signed activations a zero point, and `symmetric` does not; `auto` gives them one "
        "where the target can run it",
    )
    group_size: Annotated[int, Field(ge=2)] | None = option(
        None, doc="How many of an output channel's weights share a scale; null: all of them"
    )
    symmetric: bool = option(
        True, doc="Whether the weights' range is centred on zero; false gives the weights zero points"
    )
    smoothing: bool = option(
        False,
        doc="[Even out the channels](../export.md#channels-of-different-sizes) of each tensor before it is rounded",
    )
    overrides: Annotated[Widths, BeforeValidator(mapping_or_file)] | None = option(
        None,
        doc="The bits of single layers: a map from globs of their names to `weight_bits` and `activation_bits`, or a "
        "file of that map",
    )
    size_budget: Annotated[float, AfterValidator(_share_or_bytes)] | None = option(
        None,
        doc="Choose each layer's weight bits so that the file has at most [this size](../export.md#a-size-budget), in "
        "bytes or as a share of the dense file",
        keyword=float | None,
    )
    placement: Literal["auto", "tensors", "inputs"] = option(
        "tensors",
        doc="Which activations are quantized. `inputs`: each layer's input; `tensors`: also those around convs, adds "
        "and poolings; `auto`: those that the target holds as integers",
    )
    float_layers: Whole | None = option(
        None,
        doc="How many of the first layers compute in float; null: none, except for any that `mixed` chooses",
    )
    mixed: bool = option(
        False,
        doc="[Choose each layer's precision](../export.md#precision-follows-damage-and-time) by its measured error "
        "and time. In a run, setting `weight_bits`, `activation_bits` or `size_budget` makes false the default",
    )
    # In a run, `grid_keywords` fills these three in. `runtime` is the target's name.
    runtime: str = option("cpu", config=False)
    latency_batch: Count = option(1, config=False)
    latency_threads: Count = option(1, config=False)
    quantizable_layer_type: LayerTypes = option(
        None, doc="The types of layer to quantize, such as `Conv2d`, `Linear` or `Embedding`; null: all", keyword=Any
    )
    calibration: RangeMethod = option(
        "minmax", doc="[How ranges are chosen](ptq.md): `minmax`, `percentile`, `mse`, `relative`"
    )
    percentile: Annotated[float, Field(gt=50, le=100)] = option(
        99.99,
        doc="With `calibration=percentile`, the percentile of a tensor's values that its range reaches",
        keyword=float,
    )
    # These two name the rule by which a quantizer gets its scale. `moving_rate` is for the rule of a moving average.
    weight_quantize_type: str = option("fixed", config=False, keyword=Literal["fixed"])
    activation_quantize_type: str = option("fixed", config=False, keyword=Literal["fixed"])
    moving_rate: Unit = option(0.9, config=False)
    validation_samples: Count = option(1000, config=False)

    def check(self, at: str, epochs: int | None) -> None:
        # A scheme is the number formats of the weights and activations. Its check refuses what the target cannot run.
        scheme = Scheme(
            self.weight_bits,
            self.activation_bits,
            self.overrides or {},
            self.activation_grid,
            self.group_size,
            self.symmetric,
            self.format,
        )
        scheme.check(at, self.runtime, self.weight_quantize_type, self.activation_quantize_type)
        if self.size_budget is not None and not TARGETS[self.runtime].packs_bits:
            raise ParingError(f"{at}size_budget cannot be met for target={self.runtime}, which stores whole bytes")


GRID_REHEARSAL = {"size_budget": None, "float_layers": 0}
"""The options that are overridden in a rehearsal, which tries the method on one batch before a long run.

With them, the method neither scans the layers nor times them.
"""


def scan_size(config: Config) -> Keywords:
    """Return the keyword for the number of samples that a scan scores."""
    return {"validation_samples": config.sensitivity.samples}


def grid_keywords(config: Config) -> Keywords:
    """Return the keywords of a quantization method that come from other sections of the config."""
    return {
        **scan_size(config),
        "latency_batch": config.export.latency_batch,
        "latency_threads": config.export.latency_threads,
        "runtime": config.target,
    }


def ranking_needs(config: Config, group: str = "prune") -> dict[Need, str]:
    """Return what a method that ranks by a `score` needs, each with the setting that causes the need."""
    section = config.choice(group)
    needs: dict[Need, str] = {}
    if section.score in ("taylor", "snip"):  # these take the gradient of the loss
        needs["labels"] = f"{group}.score={section.score}"
    if section.scope == "global" and section.sparsity is not None:  # all layers are ranked together
        needs["whole model"] = f"{group}.scope=global"
    return needs


def _has_plain_masks(section: PluginConfig) -> bool:
    """Return whether this config section asks only for what `PRUNING_SOLVER` supports.

    That solver prunes a language model one transformer block at a time. `section.block` has nothing to do with those
    blocks: it is the shape of the patches of weights that are pruned together.
    """
    is_special = section.ratios or section.threshold or section.permute or section.refit or section.layer_types
    # A key that this method does not have reads as None.
    return not is_special and section.block in (None, [1, 1])


PRUNING_SOLVER = BlockSolver("paring.callbacks.block_plans.plan_pruning", covers=_has_plain_masks)
