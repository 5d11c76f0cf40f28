"""Checking that a target can run the grids that a user asks for. Nothing here loads torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paring.errors import ParingError, require_choice
from paring.plugins.registry import TARGETS


@dataclass(frozen=True)
class Scheme:
    """The grids that a user asks for."""

    weight_bits: int
    activation_bits: int | None
    overrides: Mapping[Any, Mapping[Any, int | None]]
    activation_grid: str
    group_size: int | None
    symmetric: bool
    format: str = "int"

    def check(self, at: str, runtime: str, weight_type: str, activation_type: str) -> None:
        """Refuse what cannot go together, or what `runtime` cannot run. `at` is the keys' prefix."""
        require_choice("runtime", runtime, TARGETS)
        target = TARGETS[runtime]
        if self.group_size is not None and (not isinstance(self.group_size, int) or self.group_size < 2):
            raise ParingError(f"{at}group_size={self.group_size!r} must be a whole number of at least 2")
        if (self.group_size or not self.symmetric) and weight_type in ("abs_max", "moving_average_abs_max"):
            raise ParingError(
                f"{at}weight_quantize_type={weight_type} has one symmetric grid for a whole weight, so it cannot go "
                f"with {at}group_size or {at}symmetric=false"
            )
        if self.format not in target.formats:
            able = " or ".join(f"target={name}" for name, other in TARGETS.items() if self.format in other.formats)
            advice = f"it needs {able}" if able else f"its formats are {', '.join(target.formats)}"
            raise ParingError(f"{target.title} cannot run {at}format={self.format}; {advice}")
        if not target.zero_points:
            self._require_symmetric_int8(at, target.title, activation_type)

    def _require_symmetric_int8(self, at: str, title: str, activation_type: str) -> None:
        entries = [{"weight_bits": self.weight_bits, "activation_bits": self.activation_bits}, *self.overrides.values()]
        if self.format == "fp8" and any(entry.get("weight_bits", 8) != 8 for entry in entries):
            raise ParingError(f"{at}format=fp8 has 8 bits, so {at}weight_bits cannot be another number")
        refused = []
        if any(entry.get("activation_bits", 8) != 8 for entry in entries):
            refused.append("activation_bits other than 8")
        if any((entry.get("weight_bits") or 8) > 8 for entry in entries):
            refused.append("weight_bits above 8")
        if self.activation_grid == "asymmetric":
            refused.append("activation_grid=asymmetric")
        if activation_type == "abs_max":
            refused.append("activation_quantize_type=abs_max")
        if self.group_size is not None:
            refused.append("group_size")
        if not self.symmetric:
            refused.append("symmetric=false")
        if refused:
            settings = " or ".join(at + setting for setting in refused)
            raise ParingError(f"{title} takes symmetric 8-bit numbers with fixed scales, so it cannot run {settings}")
