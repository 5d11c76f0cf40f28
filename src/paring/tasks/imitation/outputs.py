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
from paring.graph.trees import tensor_list, tensors_in
from paring.scoring.logits import are_probabilities

_EMBEDDING = re.compile(r"embed|hidden|pool|feature|latent")
_APART = 4  # times the spread of its neighbours, from which a run of channels is a part of its own
_MOST_PARTS = 16  # of one output
_MOST_CHANNELS = 4096  # of an output that is divided into parts
_NARROWEST_EMBEDDING = 16
_UNIT_TOLERANCE = 1e-3  # how far from 1 the length of a normalised vector may be
_ALWAYS = 0.95  # the share of the samples from which one output counts as always the largest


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
    return [tensor.float() for tensor in tensor_list(output) if tensor.is_floating_point()]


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
    left, right = spreads[:-1], spreads[1:].flip(0)
    left_least, left_most = left.cummin(0).values, left.cummax(0).values
    right_least, right_most = right.cummin(0).values.flip(0), right.cummax(0).values.flip(0)
    gap, place = torch.maximum(left_least / right_most, right_least / left_most).max(0)
    if gap < _APART:
        return []
    cut = int(place) + 1
    return [*_cuts(spreads[:cut]), cut, *(cut + inner for inner in _cuts(spreads[cut:]))]


def _edges(channels: Tensor) -> list[int]:
    """Return where the parts of [channels, values] begin and end. Values from 0 to 1, as scores are, stand apart."""
    channels = channels.nan_to_num(0, 0, 0)
    spreads = channels.std(1).clamp_min(1e-12)
    bounded = ((channels >= 0) & (channels <= 1)).all(1)
    runs = [0, *((bounded[1:] != bounded[:-1]).nonzero()[:, 0] + 1).tolist(), len(channels)]
    if len(runs) > _MOST_PARTS:
        runs = [0, len(channels)]
    cuts = [start + cut for start, end in pairwise(runs) for cut in _cuts(spreads[start:end])]
    edges = sorted(runs + cuts)
    return edges if len(edges) <= _MOST_PARTS else runs


def _channel_axes(batches: Sequence[Tensor], *, by_token: bool) -> list[int]:
    """Return the axes that may hold an output's channels, the likeliest first. Their size is the same in each batch."""
    first = batches[0]
    last = first.dim() - 1
    if last < 1 or any(y.dim() != first.dim() for y in batches):
        return []
    if by_token or last == 1:  # by token, the second axis has the tokens of all texts
        axes = [last]
    elif last == 2:
        axes = [last, 1]
    else:
        axes = [1, last]
    return [axis for axis in axes if all(y.shape[axis] == first.shape[axis] for y in batches)]


def _parts_of(index: int, batches: Sequence[Tensor], axes: Sequence[int]) -> list[Part]:
    """Divide one output along the first of `axes` on which its channels differ in scale, or else leave it whole."""
    variance = None
    for axis in axes:
        channels = torch.cat([y.movedim(axis, 0).flatten(1) for y in batches], 1)
        if channels.shape[1] < 2:
            continue
        edges = _edges(channels) if len(channels) <= _MOST_CHANNELS else []
        if len(edges) > 2:
            return [Part(index, _variance(channels[a:b]), axis, a, b - a) for a, b in pairwise(edges)]
        variance = variance or _variance(channels)
    return [Part(index, variance or _variance(torch.cat([y.flatten() for y in batches])[None]))]


def parts_of(outputs: Sequence[Sequence[Tensor]], metric: str, *, by_token: bool = False) -> list[Part]:
    """Divide each output of these batches. Class scores and embeddings stay whole, since their channels go together."""
    if any(len(batch) != len(outputs[0]) for batch in outputs):
        raise ParingError("without labels, the model must give the same floating-point outputs for every batch")
    parts = []
    for index, batches in enumerate(zip(*outputs, strict=True)):
        stays_whole = index == 0 and metric != "signal"
        parts += _parts_of(index, batches, [] if stays_whole else _channel_axes(batches, by_token=by_token))
    return parts


def _ends_in_a_linear_layer(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether the last layer with weights is a linear one or a conv, and not a norm."""
    called: list[nn.Module] = []
    with ExitStack() as hooks, evaluating(model):
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(lambda module, *_: called.append(module)))
        call(model, inputs)
    return bool(called) and isinstance(called[-1], nn.Linear | nn.Conv2d)


def suitable_metric(model: nn.Module, inputs: Inputs, output: Any, firsts: Sequence[Tensor], classes: int) -> str:
    """Choose `top_class` for class scores, `cosine` for embeddings, and `signal` for all else.

    `output` is the model's for `inputs`, and `firsts` has the first output of several batches.
    """
    names = [".".join(map(str, path)) for path, y in tensors_in(output).items() if y.is_floating_point()]
    first = firsts[0]
    if first.dim() not in (2, 3) or any(y.shape[-1] != first.shape[-1] for y in firsts):
        return "signal"
    width = first.shape[-1]
    rows = torch.cat([y.flatten(0, -2) for y in firsts])
    are_normalised = width > 1 and ((rows.norm(dim=1) - 1).abs() < _UNIT_TOLERANCE).all()
    if _EMBEDDING.search(names[0]) or are_normalised:
        return "cosine"
    if width < 2 or not all(map(_EMBEDDING.search, names[1:])):
        return "signal"
    if "logits" in names[0] or width == classes or are_probabilities(rows):
        return "top_class"
    if not _ends_in_a_linear_layer(model, inputs):
        return "cosine" if width >= _NARROWEST_EMBEDDING else "signal"
    # Outputs of several scales, or with one that is always the largest, are more likely values than class scores.
    varied = float(rows.argmax(1).bincount().max()) < _ALWAYS * len(rows)
    return "top_class" if first.dim() == 2 and varied and len(_edges(rows.T)) == 2 else "signal"
