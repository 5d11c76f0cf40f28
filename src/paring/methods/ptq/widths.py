"""Choosing a format, and so a number of bits, for each layer of a language model, so that its file fits a size."""

import math
from collections.abc import Mapping, Sequence
from itertools import starmap

import torch

from paring.algorithms import budgets
from paring.calibration.blockwise.selection import candidates
from paring.calibration.blockwise.sensitivities import sensitivities_of
from paring.calibration.blockwise.work import Work
from paring.callbacks.context import Context
from paring.config.schema import Config
from paring.errors import ParingError
from paring.formats.coded import Format
from paring.graph.trees import first_tensor
from paring.system.files import PlainData
from paring.targets.weights.backend import WeightsBackend

_SENSITIVITY_TOKENS = 4096  # the layers' sensitivity is measured on this many tokens
Choices = Mapping[str, Sequence[Format]]
"""The formats that each layer may get, with the widest last."""


def plan_within_budget(
    config: Config, backend: WeightsBackend, formats_by_layer: Choices, work: Work, context: Context
) -> PlainData:
    """Choose one of each layer's formats, so that the file fits `quant.size_budget`, and return that plan.

    Of the choices that fit, it takes the one with the least divergence from the dense model's outputs. That divergence
    is estimated from each layer's measured sensitivity. `work.removed` are the blocks that the file will leave out.
    """
    stack = backend.stack  # the model, taken apart into its blocks and the rest
    weights = candidates(stack.model)  # the weight of each layer that may be compressed, by its name

    def size(forms: dict[str, Format]) -> float:
        return sum(form.bytes_for(*weights[name].shape) for name, form in forms.items())

    # A group is a set of layers that the runtime needs in one format. Each is listed here as its alternatives, which
    # are dicts of {layer's name: format}. In the first alternative every layer has its first format, and so on.
    groups = [
        [{name: formats_by_layer[name][choice] for name in names} for choice in range(len(formats_by_layer[names[0]]))]
        for names in backend.together(formats_by_layer)
    ]
    allowed = config.quant.size_budget
    if allowed <= 1:  # a share of the dense file, where a larger value is a number of bytes
        # `bytes_without` is the file's size without the weights of some layers, and without some whole blocks.
        allowed *= backend.bytes_without({}, ())  # with no layers and no blocks left out, this is the whole dense file
    other_bytes = backend.bytes_without(formats_by_layer, work.removed)
    smallest = other_bytes + sum(min(map(size, group)) for group in groups)
    if smallest > allowed:
        raise ParingError(
            f"quant.size_budget allows {allowed:,.0f} bytes, but the narrowest widths take {smallest:,.0f}"
        )

    windows = torch.cat(list(map(first_tensor, context.inputs)))  # the calibration text, as [windows, tokens]
    windows = windows[: math.ceil(_SENSITIVITY_TOKENS / windows.shape[1])]
    sensitivities = sensitivities_of(stack, windows, config.blocks.damping, context.scratch, context.progress)

    def divergence(name: str, form: Format) -> float:
        """Estimate how far the model's outputs move if the layer `name` alone is rounded to this format."""
        # `ends` names the embedding and the head. If they share one weight, rounding it changes both.
        uses = stack.ends if stack.is_tied and name in stack.ends else [name]
        return sum(sensitivities[use].of(weights[name], form) for use in uses if use in sensitivities)

    sizes_and_losses = [[(size(forms), sum(starmap(divergence, forms.items()))) for forms in group] for group in groups]
    chosen = budgets.least_loss_within(sizes_and_losses, allowed - other_bytes)  # an alternative's index for each group
    chosen_formats = {
        name: form for group, choice in zip(groups, chosen, strict=True) for name, form in group[choice].items()
    }
    bits = {name: form.bits for name, form in chosen_formats.items()}
    return {
        "unit": "weight bits",
        "layers": bits,
        "formats": {name: form.title for name, form in chosen_formats.items()},
        # The mean number of bits, with each layer counting by its size.
        "overall": budgets.weighted_mean(bits, {name: weight.numel() for name, weight in weights.items()}),
    }
