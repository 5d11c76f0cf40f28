"""Post-training quantization with a function of the user's."""

from functools import cached_property

import torch
from torch import Tensor

from paring.calibration.ranges import calibrate
from paring.callbacks.grids import LateQuantization
from paring.errors import ParingError
from paring.layers.adoption import make_compressible
from paring.layers.recipe import note_skipped
from paring.layers.scores import rule_results
from paring.methods.custom_quant import CustomQuantOptions
from paring.system.user_code import KeywordFilter


class CustomQuantization(LateQuantization[CustomQuantOptions]):
    """Quantizes after training, with your function `target` as the observer or as the rounding rule.

    The name of the function's first parameter says which of the two it is.

    An observer, `target(values)`, returns the range of each row of `values`. For an activation there is one row, which
    holds a sample of its values. For a weight there is a row for each output channel. The function may also take
    `high`, which is the largest integer of the grid, and `kind`, which is "activation" or "weight".

    A rounding rule, `target(levels)`, gets a weight that has been divided by its scale, and returns whole numbers. It
    may also take `name`, `layer` and `input_rms`.
    """

    declared = CustomQuantOptions  # the class of `self.options`
    positional = ("target",)  # the option that may be passed without a keyword

    @cached_property
    def rule(self) -> KeywordFilter:
        """The user's function, checked. `rule.first` is the name of its first parameter."""
        rule = KeywordFilter(self.options.target, "quant._target_", self.options.arguments)
        if rule.first not in ("values", "levels"):
            raise ParingError(f"{rule} must call its first parameter `values`, to give ranges, or `levels`, to round")
        if rule.first == "levels" and self.options.format != "int":
            raise ParingError(f"{rule} rounds to whole numbers, unlike quant.format={self.options.format}")
        return rule

    def apply(self) -> None:  # called once, before training
        assert self.rule  # reading it checks the function, so that a bad one is refused before the training
        super().apply()

    def _ranges(self, values: Tensor, high: int, kind: str) -> Tensor:
        """Ask the observer for the range of each row of `values`, and check its answer."""
        ranges = torch.as_tensor(self.rule(values, high=high, kind=kind)).to(values).flatten()
        if len(ranges) != len(values) or not (ranges.isfinite() & (ranges >= 0)).all():
            raise ParingError(f"{self.rule} must give one finite range, not below zero, for each row of `values`")
        return ranges

    @torch.no_grad()
    def finish(self) -> None:  # called once, after training
        """Calibrate with the user's observer, or else calibrate as usual and round the weights by the user's rule."""
        if self.rule.first == "values":
            calibrate(self.model, self.context.inputs, method=self._ranges)
            return
        self.calibrate()
        # These are by layer name. A grid is a tuple of the scale, the lowest level and the highest level, and `levels`
        # has each weight divided by its scale, not yet rounded.
        layers, grids, levels = {}, {}, {}
        for name, layer in make_compressible(self.model).items():
            if layer.weight_quantizer is None or layer.tied_to is not None:  # a tied layer uses another's weight
                continue
            if layer.computed:  # by a parametrization such as weight norm, so it cannot be overwritten
                note_skipped(self.model, name, "quant", "it is rounded to nearest, since its weight is computed")
                continue
            layers[name] = layer
            grids[name] = layer.weight_quantizer.grid(layer.raw_weight)
            scale, _, _ = grids[name]
            levels[name] = layer.masked_weight() / scale
        # This calls the rule on each layer's `levels`. `evidence` is the data for `input_rms`; `step` is only a seed.
        rounded_levels = rule_results(self.rule, self.model, layers, self.context.evidence, step=0, values=levels)
        for name, rounded in rounded_levels.items():
            if not rounded.equal(rounded.round()):
                raise ParingError(f"{self.rule} must give whole numbers, but not so for {name}")
            scale, low, high = grids[name]
            layers[name].write(rounded.clamp(low, high) * scale)
