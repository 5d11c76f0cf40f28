"""Checking that a target can run the quantization that a user asks for. Nothing here loads torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paring.errors import ParingError, require_choice
from paring.plugins.registry import TARGETS


@dataclass(frozen=True)
class Scheme:
    """Holds the settings of the grids that a user asks for. A grid is the set of values that a tensor is rounded to.

    `overrides` has other bits for some layers, as in `{"head": {"weight_bits": 8}}`.
    """

    weight_bits: int
    activation_bits: int | None  # None leaves the activations in float
    overrides: Mapping[Any, Mapping[Any, int | None]]
    activation_grid: str
    group_size: int | None  # the number of neighbouring weights that share a scale, if they are grouped
    symmetric: bool  # whether the weights' grids are symmetric around zero
    format: str = "int"

    def check(self, prefix: str, runtime: str, weight_type: str, activation_type: str) -> None:
        """Refuse settings that cannot go together, or that `runtime` cannot run.

        `prefix` is put before each key in a message. It is "quant." for a config, and empty for Python keywords.
        `weight_type` and `activation_type` are the settings `weight_quantize_type` and `activation_quantize_type`.
        """
        require_choice("runtime", runtime, TARGETS)
        target = TARGETS[runtime]
        if self.group_size is not None and (not isinstance(self.group_size, int) or self.group_size < 2):
            raise ParingError(f"{prefix}group_size={self.group_size!r} must be a whole number of at least 2")
        if (self.group_size or not self.symmetric) and weight_type in ("abs_max", "moving_average_abs_max"):
            raise ParingError(
                f"{prefix}weight_quantize_type={weight_type} has one symmetric grid for a whole weight, so it cannot "
                f"go with {prefix}group_size or {prefix}symmetric=false"
            )
        if self.format not in target.formats:
            able_targets = " or ".join(
                f"target={name}" for name, other in TARGETS.items() if self.format in other.formats
            )
            advice = f"it needs {able_targets}" if able_targets else f"its formats are {', '.join(target.formats)}"
            raise ParingError(f"{target.title} cannot run {prefix}format={self.format}; {advice}")
        if not target.zero_points:  # the target's grids are all symmetric around zero
            self._require_symmetric_int8(prefix, target.title, activation_type)

    def _require_symmetric_int8(self, prefix: str, target_title: str, activation_type: str) -> None:
        """Refuse the settings that a target with only symmetric 8-bit grids cannot run.

        `prefix` is put before each key in a message.
        """
        # The bit widths of the whole model, and then those of each layer that has its own.
        widths = [{"weight_bits": self.weight_bits, "activation_bits": self.activation_bits}, *self.overrides.values()]
        if self.format == "fp8" and any(entry.get("weight_bits", 8) != 8 for entry in widths):
            raise ParingError(f"{prefix}format=fp8 has 8 bits, so {prefix}weight_bits cannot be another number")
        unsupported = {
            "activation_bits other than 8": any(entry.get("activation_bits", 8) != 8 for entry in widths),
            "weight_bits above 8": any((entry.get("weight_bits") or 8) > 8 for entry in widths),
            "activation_grid=asymmetric": self.activation_grid == "asymmetric",
            "activation_quantize_type=abs_max": activation_type == "abs_max",
            "group_size": self.group_size is not None,
            "symmetric=false": not self.symmetric,
        }
        settings = " or ".join(prefix + setting for setting, is_asked_for in unsupported.items() if is_asked_for)
        if settings:
            raise ParingError(
                f"{target_title} takes symmetric 8-bit numbers with fixed scales, so it cannot run {settings}"
            )
