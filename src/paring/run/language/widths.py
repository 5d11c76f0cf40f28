"""Each layer's bits for a size budget."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from paring.algorithms import budgets
from paring.calibration.scans.block_scanner import BlockScanner
from paring.calibration.scans.probes import probes_for
from paring.callbacks.context import Context
from paring.callbacks.scans import table_for
from paring.errors import ParingError
from paring.formats.groups import Format, choose_grid, coded
from paring.graph.blocks import Stack
from paring.targets.transformers.model_folder import packs

_PROBED_BITS = 3
_HEADER_BYTES = 90  # at most, for a tensor's type, shape and place in its file


def _bytes_besides(stack: Stack, forms: Mapping[str, Format]) -> float:
    """Of all but the codes."""
    total: float = stack.bytes + sum(len(key) + _HEADER_BYTES for key in stack.model.state_dict())
    for name, form in forms.items():
        weight = stack.model.get_parameter(f"{name}.weight")
        total += weight.numel() * form.spare_bits(weight.shape[1]) / 8 - weight.nbytes
        total += (3 - form.symmetric) * (len(f"{name}.weight_zero_point") + _HEADER_BYTES)
    return total


def widths_for(
    budget: float, stack: Stack, forms: Mapping[str, Format], pinned: Collection[str], windows: Tensor, context: Context
) -> dict[str, int]:
    """`forms` have the widest widths, which the `pinned` layers and those outside the blocks keep.

    Each layer is scanned at one width, since the divergence that rounding causes goes with the square of the scale.
    """
    if not all(packs(stack.model.get_submodule(name)) for name in forms):
        raise ParingError("quant.size_budget cannot be met, since only plain linear layers can be packed")
    sizes = {name: stack.model.get_parameter(f"{name}.weight").numel() for name in forms}
    free = [name for name in forms if name not in pinned and name.startswith(f"{stack.path}.")]
    widths = {name: np.arange(form.bits, 1 if name in free else form.bits - 1, -1.0) for name, form in forms.items()}
    most, rest = budget * (stack.dense_bytes if budget <= 1 else 1), _bytes_besides(stack, forms)
    if (least := rest + sum(widths[name][-1] * size / 8 for name, size in sizes.items())) > most:
        raise ParingError(f"quant.size_budget allows {most:,.0f} bytes, but the narrowest widths take {least:,.0f}")

    def rounded(name: str, weight: Tensor, bits: int) -> Tensor:
        form = replace(forms[name], bits=bits)
        return coded(weight, *choose_grid(weight, form), form).weight()

    harms = dict.fromkeys(forms, 0.0)
    if free:
        scanner = BlockScanner(stack, windows, free, context.scratch, rounded)
        table = table_for(scanner, probes_for("bits", [_PROBED_BITS]), context, None, free)
        harms |= {name: curve[0]["divergence"] for name, curve in table["layers"].items()}
    curves = {name: (bits, (harms[name] + 1e-12) / sizes[name] / (2**bits - 1) ** 2) for name, bits in widths.items()}
    plan = budgets.bits_for_size(curves, sizes, (most - rest) / (4 * sum(sizes.values())))
    context.report("plan_bits", {"unit": "weight bits", "layers": plan, "overall": budgets.overall(plan, sizes)})
    return plan
