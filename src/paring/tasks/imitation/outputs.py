"""Reading from a model's outputs which measure suits them, and which of their parts have a scale of their own."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.trees import tensors_in
from paring.scoring.logits import are_probabilities

_EMBEDDING = re.compile(r"embed|hidden|pool|feature|latent")
_APART = 4  # times the spread of its neighbours, from which a run of channels is a part of its own
_MOST_PARTS, _MOST_CHANNELS = 16, 4096
_NARROWEST_EMBEDDING = 16


@dataclass(frozen=True)
class Part:
    """The channels from `start` on along `axis` of one output, or the whole output if `axis` is None."""

    output: int
    variance: float
    axis: int | None = None
    start: int = 0
    length: int = 0

    def of(self, outputs: Sequence[Tensor]) -> Tensor:
        whole = outputs[self.output]
        return whole if self.axis is None else whole.narrow(self.axis, self.start, self.length)


def float_outputs(output: Any) -> list[Tensor]:
    return [tensor.float() for tensor in tensors_in(output).values() if tensor.is_floating_point()]


def token_mask(inputs: Inputs) -> Tensor | None:
    """Return [batch, length], which is true at the tokens of a batch of texts that are no padding."""
    masks = (tensor for path, tensor in tensors_in(inputs).items() if path[-1:] == ("attention_mask",))
    mask = next(masks, None)
    return mask.bool().cpu() if mask is not None and mask.dim() == 2 else None


def without_padding(outputs: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    """Return the outputs, with each that has a vector for every token reduced to [1, real tokens, ...]."""
    return [y[mask][None] if mask is not None and y.dim() > 2 and y.shape[:2] == mask.shape else y for y in outputs]


def _variance(channels: Tensor) -> float:
    """Return the variance of the finite values of [channels, values], each about its own channel's mean.

    A constant part is measured against its size instead.
    """
    values = channels.double().where(channels.isfinite(), torch.nan)
    if values.isnan().all():
        return 1.0
    variance = (values - values.nanmean(1, keepdim=True)).square().nanmean()
    return max(float(variance), 1e-6 * float(values.square().nanmean()), 1e-12)


def _cuts(spreads: Tensor) -> list[int]:
    """Return the places at which all channels on one side spread far more than all on the other."""
    if len(spreads) < 2:
        return []
    left = spreads.cummin(0).values[:-1], spreads.cummax(0).values[:-1]
    right = spreads.flip(0).cummin(0).values.flip(0)[1:], spreads.flip(0).cummax(0).values.flip(0)[1:]
    gap, place = torch.maximum(left[0] / right[1], right[0] / left[1]).max(0)
    if gap < _APART:
        return []
    cut = int(place) + 1
    return [*_cuts(spreads[:cut]), cut, *(cut + inner for inner in _cuts(spreads[cut:]))]


def _edges(channels: Tensor) -> list[int]:
    """Return where the parts of [channels, values] begin and end. Values from 0 to 1, as scores are, stand apart."""
    channels = channels.nan_to_num(0, 0, 0)
    bounded, spreads = ((channels >= 0) & (channels <= 1)).all(1), channels.std(1).clamp_min(1e-12)
    runs = [0, *((bounded[1:] != bounded[:-1]).nonzero()[:, 0] + 1).tolist(), len(channels)]
    runs = runs if len(runs) <= _MOST_PARTS else [0, len(channels)]
    edges = sorted({*runs, *(start + cut for start, end in pairwise(runs) for cut in _cuts(spreads[start:end]))})
    return edges if len(edges) <= _MOST_PARTS else runs


def _parts_of(index: int, batches: Sequence[Tensor], *, divided: bool, by_token: bool) -> list[Part]:
    first, whole = batches[0], None
    axes = dict.fromkeys([1, first.dim() - 1] if first.dim() > 3 else [first.dim() - 1, 1])
    if by_token:  # the second axis has the tokens of all texts
        axes = {first.dim() - 1: None}
    for axis in (axis for axis in axes if divided and 0 < axis < first.dim()):
        if all(y.dim() == first.dim() and y.shape[axis] == first.shape[axis] for y in batches):
            channels = torch.cat([y.movedim(axis, 0).flatten(1) for y in batches], 1)
            if channels.shape[1] < 2:
                continue
            if len(channels) <= _MOST_CHANNELS and len(edges := _edges(channels)) > 2:
                return [Part(index, _variance(channels[a:b]), axis, a, b - a) for a, b in pairwise(edges)]
            whole = whole or _variance(channels)
    return [Part(index, whole or _variance(torch.cat([y.flatten() for y in batches])[None]))]


def parts_of(outputs: Sequence[Sequence[Tensor]], metric: str, *, by_token: bool = False) -> list[Part]:
    """Divide each output of these batches. Class scores and embeddings stay whole, since their channels go together."""
    if not outputs[0] or any(len(batch) != len(outputs[0]) for batch in outputs):
        raise ParingError("without labels, the model must give the same floating-point outputs for every batch")
    return [
        part
        for index, batches in enumerate(zip(*outputs, strict=True))
        for part in _parts_of(index, batches, divided=metric == "signal" or index > 0, by_token=by_token)
    ]


def _ends_in_a_linear_layer(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether the last layer with weights is a linear one or a conv, and not a norm."""
    called: list[nn.Module] = []
    with ExitStack() as hooks, evaluating(model):
        for module in (module for module in model.modules() if next(module.parameters(False), None) is not None):
            hooks.enter_context(module.register_forward_hook(lambda module, *_: called.append(module)))
        call(model, inputs)
    return bool(called) and isinstance(called[-1], nn.Linear | nn.Conv2d)


def suitable_metric(model: nn.Module, inputs: Inputs, output: Any, firsts: Sequence[Tensor], classes: int) -> str:
    """Choose `top_class` for class scores, `cosine` for embeddings, and `signal` for all else.

    `output` is the model's for `inputs`, and `firsts` has the first output of several batches.
    """
    names = [".".join(map(str, path)) for path, y in tensors_in(output).items() if y.is_floating_point()]
    if (first := firsts[0]).dim() not in (2, 3) or any(y.shape[-1] != first.shape[-1] for y in firsts):
        return "signal"
    width, rows = first.shape[-1], torch.cat([y.flatten(0, -2) for y in firsts])
    if _EMBEDDING.search(names[0]) or (width > 1 and ((rows.norm(dim=1) - 1).abs() < 1e-3).all()):
        return "cosine"
    if width < 2 or any(not _EMBEDDING.search(name) for name in names[1:]):
        return "signal"
    if "logits" in names[0] or width == classes or are_probabilities(rows):
        return "top_class"
    if not _ends_in_a_linear_layer(model, inputs):
        return "cosine" if width >= _NARROWEST_EMBEDDING else "signal"
    # Outputs of several scales, or with one that is always the largest, are more likely values than class scores.
    varied = float(rows.argmax(1).bincount().max()) < 0.95 * len(rows)
    return "top_class" if first.dim() == 2 and varied and len(_edges(rows.T)) == 2 else "signal"
