"""A conv or linear layer seen as a matrix product: outputs = patches x weight rows, for each conv group.

A patch is the part of the input from which one output position is computed. For a 3 x 3 conv over 16 channels, it has
3 x 3 x 16 values. For a linear layer, it is one input vector. A layer's Hessian is the D x D matrix of the products of
its patches' values, summed over the patches.

In shapes, G counts the conv groups, O the outputs, I the inputs of one group, D = I x the kernel's size, P the output
positions and R any rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.conv import _ConvNd

from paring.graph.weights import groups_of
from paring.layers.compressed import CompressedLayer

_WIDEST = 6144  # a layer's whole Hessian is used if it has at most this many inputs
FINE_BITS = 7  # a weight that is rounded to at least this many bits counts as being on a fine grid
_WIDEST_IF_FINE = 4096  # on a fine grid, the whole Hessian of more inputs than this is not worth its time
_PART = 512  # a wider layer's Hessian is cut into diagonal blocks of this many inputs
_MOST_VALUES = 1 << 27  # the most values that the patches of one batch may hold


def is_wide(layer: CompressedLayer) -> bool:
    """Return whether the Hessian of the layer's inputs is too large, so that only its diagonal blocks are used."""
    inputs = layer.raw_weight[0].numel()  # D
    is_fine = layer.weight_quantizer is not None and layer.weight_quantizer.bits >= FINE_BITS
    return inputs > _WIDEST or (is_fine and inputs > _WIDEST_IF_FINE)


def in_parts(layer: CompressedLayer, rows: Tensor) -> Tensor:
    """Split a wide layer's [G, R, D] into [G x parts, R, 512], padded with zeros. Each part then acts as a group.

    The rows of any other layer are returned as they are.
    """
    if not is_wide(layer):
        return rows
    padded = F.pad(rows, (0, -rows.shape[2] % _PART))  # up to the next multiple of `_PART`
    return torch.unflatten(padded, 2, (-1, _PART)).transpose(1, 2).flatten(0, 1)


def from_parts(layer: CompressedLayer, parts: Tensor) -> Tensor:
    """Undo `in_parts`."""
    if not is_wide(layer):
        return parts
    rows = torch.unflatten(parts, 0, (groups_of(layer), -1)).transpose(1, 2).flatten(2)
    return rows[..., : layer.raw_weight[0].numel()]


def as_rows(layer: CompressedLayer, weight: Tensor) -> Tensor:
    """Reshape a weight from [O, I, *kernel] to [G, O / G, D], with input channels innermost, as in `patches`."""
    return weight.movedim(1, -1).reshape(groups_of(layer), len(weight) // groups_of(layer), -1)


def from_rows(layer: CompressedLayer, rows: Tensor) -> Tensor:
    """Undo `as_rows`."""
    outputs, inputs, *kernel = layer.raw_weight.shape
    return rows.reshape(outputs, *kernel, inputs).movedim(-1, 1)


def _sample(layer: CompressedLayer, view: Tensor, leading: int, limit: int) -> Tensor:
    """Flatten the first `leading` axes of `view` into one axis of positions, and keep at most `limit` positions.

    Fewer are kept if the layer's patches would hold more than `_MOST_VALUES`, or more than a quarter of that in a layer
    with over `_WIDEST` inputs. The positions are drawn with a fixed seed, so tensors with the same leading shape keep
    the same ones.
    """
    inputs = layer.raw_weight[0].numel()
    most_values = _MOST_VALUES // 4 if inputs > _WIDEST else _MOST_VALUES
    limit = min(limit, max(most_values // (groups_of(layer) * inputs), 1))
    shape = view.shape[:leading]
    if shape.numel() <= limit:
        return view.flatten(0, leading - 1).float()
    picks = torch.randint(shape.numel(), (limit,), generator=torch.Generator().manual_seed(0)).sort().values
    return view[torch.unravel_index(picks.to(view.device), shape)].float()


def _padded(layer: _ConvNd, x: Tensor) -> Tensor:
    """Return the input with the conv's padding.

    A transposed conv is a plain one, with its kernel reversed, over its input spread out with zeros.
    """
    if not layer.transposed:
        # This private attribute is the conv's padding in the form that `F.pad` takes.
        if not any(layer._reversed_padding_repeated_twice):
            return x
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        return F.pad(x, layer._reversed_padding_repeated_twice, mode)
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], layer.stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    # Along each spatial axis, the input goes to every `stride`-th place.
    spread[tuple(slice(None, None, stride) for stride in (1, 1, *layer.stride))] = x
    # `F.pad` takes the last axis first, with a number for each of its two ends.
    return F.pad(spread, [side for margin in reversed(_margins(layer)) for side in (margin, margin)])


def _margins(layer: Any) -> list[int]:
    """Return, for each spatial axis, the padding of the plain conv that a transposed one amounts to."""
    return [
        dilation * (size - 1) - padding
        for size, dilation, padding in zip(layer.kernel_size, layer.dilation, layer.padding, strict=True)
    ]


def patches(layer: CompressedLayer, x: Tensor, *, limit: int) -> Tensor:
    """Return the patches of the layer's input `x`, at up to `limit` output positions, as [G, P, D]."""
    if not isinstance(layer, _ConvNd):
        return _sample(layer, x.reshape(-1, x.shape[-1]), leading=1, limit=limit)[None]
    view = _padded(layer, x).movedim(1, -1).contiguous()  # [batch, *sizes, channels]
    spatial = len(layer.kernel_size)  # the number of spatial axes
    # Slide the kernel along each spatial axis. This leaves [batch, *output positions, channels, *kernel].
    for axis, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        # Take windows as long as the dilated kernel. `_padded` has already applied a transposed conv's stride.
        view = view.unfold(axis + 1, dilation * (size - 1) + 1, 1 if layer.transposed else stride)[..., ::dilation]
    rows = _sample(layer, view.movedim(spatial + 1, -1), leading=spatial + 1, limit=limit)  # [P, *kernel, channels]
    if layer.transposed:
        rows = rows.flip(list(range(1, spatial + 1)))  # which does the same as reversing the kernel
    # Split the channels by conv group, put the groups first, and merge the kernel and a group's channels into D.
    return torch.unflatten(rows, -1, (layer.groups, -1)).movedim(-2, 0).flatten(2)


def output_rows(layer: Any, y: Tensor, *, limit: int) -> Tensor:
    """Return the layer's outputs at the positions that `patches` takes, as [G, P, O / G]."""
    # Cut off a transposed conv's output padding, for which `patches` has no positions. Without that padding, an axis
    # has a multiple of the stride plus `1 + margin - pad` positions.
    if getattr(layer, "transposed", False):
        for axis, (stride, margin, pad) in enumerate(zip(layer.stride, _margins(layer), layer.padding, strict=True), 2):
            output_padding = (y.shape[axis] - (1 + margin - pad)) % stride
            y = y.narrow(axis, 0, y.shape[axis] - output_padding)
    view = y.movedim(1, -1) if isinstance(layer, _ConvNd) else y.reshape(-1, y.shape[-1])
    rows = _sample(layer, view, leading=view.dim() - 1, limit=limit)  # [P, O]
    return torch.unflatten(rows, -1, (groups_of(layer), -1)).movedim(1, 0)
