"""Looking at a model's outputs to choose a metric for them, and to divide them into parts of different scales.

This serves a model without labels, which is compared with the dense model's outputs. For example, one output may hold
4 channels of box corners in pixels, followed by 80 channels of scores from 0 to 1. The errors of the corners would
swamp those of the scores, so the two become separate parts. A channel's spread is its standard deviation.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.trees import finite_or_zero, tensor_list, tensors_in
from paring.layers.watching import hooked
from paring.scoring.logits import are_probabilities

_EMBEDDING = re.compile(r"embed|hidden|pool|feature|latent")  # matches the name of an output that is an embedding
_SPREAD_RATIO = 4  # neighbouring runs of channels are separate parts if their spreads differ by at least this factor
_MOST_PARTS = 16  # the most parts into which one output is divided
_MOST_CHANNELS = 4096  # an output with more channels is not divided
_NARROWEST_EMBEDDING = 16  # the fewest channels for an output to be guessed to be an embedding
_UNIT_TOLERANCE = 1e-3  # how far from 1 the length of a normalised vector may be
_NEARLY_ALWAYS = 0.95  # a channel counts as always the largest if it is so in at least this share of the samples


@dataclass(frozen=True)
class Part:
    """A run of channels of one output, whose error is measured against its own `variance`.

    `output` is the index of that output. The part is `length` channels from `start` along `axis`, or the whole output
    if `axis` is None.
    """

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
    """Return [batch, length], which is true at real tokens and false at padding, or None if there is no such mask."""
    masks = (tensor for path, tensor in tensors_in(inputs).items() if path[-1:] == ("attention_mask",))
    mask = next(masks, None)
    return mask.bool().cpu() if mask is not None and mask.dim() == 2 else None


def without_padding(outputs: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    """Return the outputs without their padding. An output with a vector per token becomes [1, real tokens, ...]."""
    if mask is None:
        return list(outputs)
    return [y[mask][None] if y.dim() > 2 and y.shape[:2] == mask.shape else y for y in outputs]


def _variance(channels: Tensor) -> float:
    """Return the variance of the finite values of [channels, values], each about its own channel's mean.

    A constant part has no variance, so the result is at least a small share of the values' mean square. It is also
    above zero if all the values are zero, since errors are divided by it.
    """
    values = channels.double().where(channels.isfinite(), torch.nan)
    if values.isnan().all():
        return 1.0  # which leaves the error unscaled
    variance = (values - values.nanmean(1, keepdim=True)).square().nanmean()
    return max(float(variance), 1e-6 * float(values.square().nanmean()), 1e-12)


def _cuts(spreads: Tensor) -> list[int]:
    """Return the indices at which to divide the channels, given each channel's standard deviation.

    The channels are divided where all those on one side spread far more than all those on the other. Each side is then
    divided again in the same way.
    """
    if len(spreads) < 2:
        return []
    # Place i lies between the channels i and i + 1. For each place, find the least and the greatest spread on its left.
    left = spreads[:-1]
    left_least = left.cummin(0).values
    left_most = left.cummax(0).values
    # Do the same for its right. `cummin` and `cummax` only run forwards, so the spreads are reversed for them, and
    # their results are reversed back.
    right_reversed = spreads[1:].flip(0)
    right_least = right_reversed.cummin(0).values.flip(0)
    right_most = right_reversed.cummax(0).values.flip(0)
    # A place's ratio is the factor by which every spread on one side exceeds every spread on the other.
    ratios = torch.maximum(left_least / right_most, right_least / left_most)
    best_ratio, place = ratios.max(0)
    if best_ratio < _SPREAD_RATIO:
        return []
    cut = int(place) + 1
    return [*_cuts(spreads[:cut]), cut, *(cut + inner for inner in _cuts(spreads[cut:]))]


def _edges(channels: Tensor) -> list[int]:
    """Return the channel indices that bound the parts of [channels, values], from 0 to the number of channels.

    First the channels whose values all lie from 0 to 1, as scores do, are separated from the others. Then each run of
    channels is divided by its spreads. Either step is dropped if it gives too many parts.
    """
    channels = finite_or_zero(channels)
    spreads = channels.std(1).clamp_min(1e-12)
    is_bounded = ((channels >= 0) & (channels <= 1)).all(1)
    # A new run starts wherever `is_bounded` changes from one channel to the next.
    run_edges = [0, *(is_bounded.diff().nonzero()[:, 0] + 1).tolist(), len(channels)]
    if len(run_edges) > _MOST_PARTS:
        run_edges = [0, len(channels)]
    cuts = [start + cut for start, end in pairwise(run_edges) for cut in _cuts(spreads[start:end])]
    edges = sorted(run_edges + cuts)
    return edges if len(edges) <= _MOST_PARTS else run_edges


def _channel_axes(batches: Sequence[Tensor], *, by_token: bool) -> list[int]:
    """Return the axes that may hold an output's channels, the likeliest first.

    Only an axis that has the same size in every batch can. `by_token` says that the inputs are texts, whose padding has
    been removed from the output.
    """
    first = batches[0]
    last = first.dim() - 1
    if last < 1 or any(y.dim() != first.dim() for y in batches):
        return []
    if by_token or last == 1:  # with `by_token`, axis 1 holds the tokens of all the texts
        axes = [last]
    elif last == 2:  # more likely [batch, length, channels] than [batch, channels, length]
        axes = [last, 1]
    else:  # more likely [batch, channels, height, width] than channels last
        axes = [1, last]
    return [axis for axis in axes if all(y.shape[axis] == first.shape[axis] for y in batches)]


def _parts_of(index: int, batches: Sequence[Tensor], axes: Sequence[int]) -> list[Part]:
    """Divide the output of this `index` into parts, given its value in several `batches`.

    It is divided along the first of `axes` on which its channels differ in scale. If there is none, it stays whole.
    """
    variance = None
    for axis in axes:
        channels = torch.cat([y.movedim(axis, 0).flatten(1) for y in batches], 1)
        if channels.shape[1] < 2:  # a channel with a single value has no spread
            continue
        edges = _edges(channels) if len(channels) <= _MOST_CHANNELS else []
        if len(edges) > 2:  # more than one part
            return [
                Part(index, _variance(channels[start:end]), axis, start, end - start) for start, end in pairwise(edges)
            ]
        variance = variance or _variance(channels)  # if the output stays whole, the likeliest axis decides
    # If no axis has given a variance, all the values count as one channel.
    return [Part(index, variance or _variance(torch.cat([y.flatten() for y in batches])[None]))]


def parts_of(outputs: Sequence[Sequence[Tensor]], metric: str, *, by_token: bool = False) -> list[Part]:
    """Divide each of the model's outputs into parts. `outputs` has the list of outputs for each of several batches.

    The first output stays whole if the `metric` takes it for class scores or an embedding, since the channels of those
    belong together. The metric "signal" takes it for plain values. `by_token` says that the inputs are texts.
    """
    if any(len(batch) != len(outputs[0]) for batch in outputs):
        raise ParingError("without labels, the model must give the same floating-point outputs for every batch")
    parts = []
    for index, batches in enumerate(zip(*outputs, strict=True)):
        stays_whole = index == 0 and metric != "signal"
        parts += _parts_of(index, batches, [] if stays_whole else _channel_axes(batches, by_token=by_token))
    return parts


def _ends_in_a_linear_layer(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether the last layer with weights to run is a linear layer or a conv, rather than, say, a norm."""
    called: list[nn.Module] = []
    weighted = [module for module in model.modules() if list(module.parameters(recurse=False))]
    # Each of those modules notes itself in `called` when it runs.
    with hooked(dict.fromkeys(weighted, lambda module, *_: called.append(module))), evaluating(model):
        call(model, inputs)
    return bool(called) and isinstance(called[-1], nn.Linear | nn.Conv2d)


def suitable_metric(
    model: nn.Module, inputs: Inputs, output: Any, first_outputs: Sequence[Tensor], classes: int
) -> str:
    """Choose `top_class` for class scores, `cosine` for embeddings, and `signal` for all else.

    `output` is the model's output for `inputs`. `first_outputs` holds the first floating-point output of each of
    several batches, and `classes` is the number of classes in the data.
    """
    names = [".".join(map(str, path)) for path, y in tensors_in(output).items() if y.is_floating_point()]
    first = first_outputs[0]
    # An output that is no vector of a fixed width for each sample or token is neither class scores nor an embedding.
    if first.dim() not in (2, 3) or any(y.shape[-1] != first.shape[-1] for y in first_outputs):
        return "signal"
    width = first.shape[-1]
    rows = torch.cat([y.flatten(0, -2) for y in first_outputs])
    are_normalised = width > 1 and ((rows.norm(dim=1) - 1).abs() < _UNIT_TOLERANCE).all()
    if _EMBEDDING.search(names[0]) or are_normalised:
        return "cosine"
    # The model is no classifier if it gives a single value, or a further output that is not named as an embedding.
    if width < 2 or not all(map(_EMBEDDING.search, names[1:])):
        return "signal"
    if "logits" in names[0] or width == classes or are_probabilities(rows):
        return "top_class"
    # Neither the names nor the values have settled it, so the model's last layer is the next clue.
    if not _ends_in_a_linear_layer(model, inputs):
        return "cosine" if width >= _NARROWEST_EMBEDDING else "signal"
    # The output is taken for class scores if it has one vector for each sample, no channel is nearly always the
    # largest, and all the channels have one scale.
    top_channel_varies = float(rows.argmax(1).bincount().max()) < _NEARLY_ALWAYS * len(rows)
    if first.dim() == 2 and top_channel_varies and len(_edges(rows.T)) == 2:  # two edges bound a single part
        return "top_class"
    return "signal"
