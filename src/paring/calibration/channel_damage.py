"""Ranking a group's channels by what their loss does to the model's output, once their readers are refitted.

A reader's error counts by how much the output moves with it, which one backward pass of random signs shows. That
takes errors at different positions to be unrelated, so each group's curve is then scaled to a measured point.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paring.algorithms.elimination import Elimination
from paring.calibration.moments import Moments
from paring.calibration.patches import as_rows, from_parts, from_rows, in_parts, output_rows, patches
from paring.graph.calls import call, copy_of, evaluating, flat_output, widened
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.groups import ChannelGroup, Member, cuts_for
from paring.graph.channels.trials import Ranking, masked
from paring.graph.inputs import Inputs
from paring.graph.trees import tensors_in
from paring.graph.weights import channel_axis, groups_of
from paring.layers.compressed import CompressedLayer
from paring.system.progress import Progress, counted

_STEPS = 32
_POSITIONS_FOR_EACH_INPUT, _FEWEST_POSITIONS = 4, 16384
_VALUES = 1 << 20  # of the input, in one pass
_MEASURED_SAMPLES, _MEASURED_PASSES = 256, 3
_MOST_INPUTS = 2400
_MOST_OUTPUTS = 4096  # beyond which each output's error counts alone


class Order(NamedTuple):
    channels: Tensor
    """[parts, run]: each run's channels, counted from its start, in the order in which they go."""
    costs: Tensor
    """[run]: the damage that the next channel of every run adds."""


class _Reader:
    """One layer's inputs, and how much the model's output moves with each of the layer's.

    A large kernel's taps count as unrelated uses of the same channels, which takes a few hundredths of the time.
    """

    def __init__(self, layer: CompressedLayer, passes: int) -> None:
        self.layer, size = layer, layer.raw_weight[0].numel()
        self.taps = layer.raw_weight[0, 0].numel() if size > _MOST_INPUTS else 1
        self.limit = -(-max(_POSITIONS_FOR_EACH_INPUT * size // self.taps, _FEWEST_POSITIONS) // passes)
        self.inputs, self.gradients = Moments(), Moments()
        self.sensitivity: Any = None

    def _blocks(self, rows: Tensor) -> Tensor:
        """[G, R, D] as the problems that are solved apart."""
        return in_parts(self.layer, rows) if self.taps == 1 else rows.reshape(len(rows), -1, rows.shape[2] // self.taps)

    def _rows(self, blocks: Tensor) -> Tensor:
        return (
            from_parts(self.layer, blocks)
            if self.taps == 1
            else blocks.reshape(len(blocks), -1, self.taps * blocks.shape[2])
        )

    def see(self, x: Tensor) -> None:
        self.inputs.add(self._blocks(patches(self.layer, x.detach(), limit=-(-self.limit // self.taps))))

    def add_gradient(self, gradient: Tensor) -> None:
        rows = output_rows(self.layer, gradient, limit=4 * self.limit)
        rows = rows * (gradient.numel() / rows.numel()) ** 0.5
        if rows.shape[2] <= _MOST_OUTPUTS:
            self.gradients.add(rows)
            self.sensitivity = self.gradients.squares
        else:
            self.sensitivity = rows.square().sum(1) + (0 if self.sensitivity is None else self.sensitivity)

    def eliminations(self, member: Member) -> list[Elimination]:
        """One for each conv group, or for each part of a wide layer."""
        layer, inputs = self.layer, self.layer.raw_weight.shape[1]
        rows = as_rows(layer, layer.masked_weight()).float()
        weighted = self.sensitivity @ rows if self.sensitivity.dim() == 3 else self.sensitivity[..., None] * rows
        weights, weighted = self._blocks(rows), self._blocks(weighted)
        size, channels = weights.shape[2], member.channels[..., None]
        starts = channels // inputs * (len(weights) // groups_of(layer)) * size + channels % inputs
        columns = torch.where(channels >= 0, starts + torch.arange(0, rows.shape[2] // self.taps, inputs), -1).flatten(
            1
        )
        found = []
        for index, centred in enumerate(self.inputs.covariance(1e-4)):
            own = torch.where(columns // size == index, columns % size, -1)
            own = own.sort(descending=True).values[:, : max(int((own >= 0).sum(1).max()), 1)]
            found.append(Elimination(weights[index], weighted[index], centred, own))
        return found

    def refit(self, eliminations: Sequence[Elimination], stack: ExitStack) -> None:
        """Give the layer its refitted weight and intercept, until `stack` closes."""
        layer, before = self.layer, self.layer.raw_weight.clone()
        rows = self._rows(torch.stack([elimination.refitted() for elimination in eliminations]))
        mean = self._rows(self.inputs.mean.repeat(1, self.taps, 1))
        shift = ((as_rows(layer, layer.masked_weight()) - rows) @ mean.mT).reshape(
            -1, *[1] * (-1 - channel_axis(layer))
        )
        layer.write(from_rows(layer, rows))
        stack.callback(layer.write, before)
        stack.enter_context(layer.register_forward_hook(lambda _, args, output: output + shift))


class _Passes(Sequence[Inputs]):
    """The batches, split so that a backward pass takes little memory. Only a lone tensor can be split."""

    def __init__(self, batches: Sequence[Inputs]) -> None:
        self.batches, self.places = batches, list[tuple[int, slice]]()
        for index, batch in enumerate(batches):
            size = max(min(_VALUES // batch[0].numel(), 128), 1) if isinstance(batch, Tensor) else 1
            starts = range(0, len(batch) if isinstance(batch, Tensor) else 1, size)
            self.places += [(index, slice(start, start + size)) for start in starts]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        batch = self.batches[self.places[index][0]]
        return batch[self.places[index][1]] if isinstance(batch, Tensor) else batch


def _output(model: nn.Module, inputs: Inputs, readers: Mapping[str, _Reader] | None) -> Tensor:
    """With `readers`, their outputs stand in for the model's, whose size may change or which has no gradient."""
    if readers is None:
        return flat_output(call(model, inputs))
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for reader in readers.values():
            hooks.enter_context(reader.layer.register_forward_hook(lambda _, args, y: outputs.append(y.flatten() * 1)))
        call(model, inputs)
    return torch.cat(outputs)


class _Judge:
    def __init__(self, model: nn.Module, groups: Sequence[ChannelGroup], batches: Sequence[Inputs]) -> None:
        self.model, self.passes = model, _Passes(batches)
        first = self.passes[0]
        measured = min(_MEASURED_PASSES, -(-_MEASURED_SAMPLES // len(first)) if isinstance(first, Tensor) else 3)
        self.unseen = [self.passes[index] for index in range(len(self.passes))[-measured:]]
        self.seen = range(len(self.passes) - measured * (len(self.passes) >= 4 * measured))
        layers = {m.name: model.get_submodule(m.name) for group in groups for m in group.layers(model, "in")}
        self.readers = {n: _Reader(m, len(self.seen)) for n, m in layers.items() if isinstance(m, CompressedLayer)}
        with Ranking() as ranking:
            floats = [y for y in tensors_in(call(model, first)).values() if y.is_floating_point() and y.numel()]
        cut = {member.name for group in groups for member in group.layers(model, "out")}
        last = {name: reader for name, reader in self.readers.items() if name not in cut}
        self.ends = (last or self.readers) if ranking.seen or not floats else None

    def observe(self, progress: Progress | None) -> None:
        taps: list[Tensor] = []

        def tap(reader: _Reader, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            reader.see(args[0])
            if torch.is_grad_enabled():
                taps.append(output.new_zeros(()).requires_grad_())
                (output := output + taps[-1]).register_hook(reader.add_gradient)
            return output

        generator = torch.Generator().manual_seed(0)
        with ExitStack() as hooks:
            for reader in self.readers.values():
                hooks.enter_context(reader.layer.register_forward_hook(partial(tap, reader)))
            for index in counted(self.seen, "Scoring channels", progress):
                with torch.set_grad_enabled(index % 3 == 0):
                    output = _output(self.model, self.passes[index], self.ends)
                if output.requires_grad:
                    signs = torch.randn(output.shape, generator=generator).to(output) * output.isfinite()
                    torch.autograd.grad(output, taps, signs, allow_unused=True)
                taps.clear()
        self.readers = {name: reader for name, reader in self.readers.items() if reader.sensitivity is not None}
        self.dense = self.outputs()

    def outputs(self) -> Tensor:
        return torch.cat([_output(self.model, inputs, self.ends) for inputs in self.unseen]).nan_to_num(0, 0, 0)

    def measured(self, group: ChannelGroup, gone: Tensor, problems: Mapping[str, Sequence[Elimination]]) -> float:
        """The share of the output's energy that is lost with the channels in `gone`."""
        with masked(
            self.model, {n: s for n, s in cuts_for([group], {group.root: gone}).items() if "in" not in s}
        ) as stack:
            for name, eliminations in problems.items():
                self.readers[name].refit(eliminations, stack)
            outputs = self.outputs()
        if outputs.shape != self.dense.shape:
            return 1.0
        return float((outputs - self.dense).square().sum() / self.dense.square().sum().clamp_min(1e-30))

    def order(self, group: ChannelGroup) -> Order | None:
        members = [member for member in group.layers(self.model, "in") if member.name in self.readers]
        problems = {member.name: self.readers[member.name].eliminations(member) for member in members}
        if not (every := [elimination for eliminations in problems.values() for elimination in eliminations]):
            return None
        run = group.width // group.parts
        gone, starts = torch.zeros(group.parts, run, dtype=torch.bool), torch.arange(group.parts)[:, None] * run
        order, costs, size, scale = [], list[float](), -(-run // _STEPS), None
        for done in range(0, run, size):
            each = torch.stack([elimination.costs() for elimination in every]).sum(0).cpu().reshape(gone.shape)
            order.append(picks := each.masked_fill(gone, torch.inf).argsort(stable=True)[:, : min(size, run - done)])
            gone.scatter_(1, picks, True)
            cost = sum(elimination.remove((picks + starts).flatten()) for elimination in every)
            costs += [cost / picks.shape[1]] * picks.shape[1]
            if scale is None and 2 * len(costs) >= run and sum(costs) > 0:
                scale = self.measured(group, gone.flatten().nonzero()[:, 0], problems) / sum(costs)
        return Order(torch.cat(order, 1), torch.tensor(costs, dtype=torch.float64) * (scale or 0.0))


def order_by_damage(
    model: nn.Module, groups: Sequence[ChannelGroup], batches: Sequence[Inputs], progress: Progress | None = None
) -> dict[str, Order]:
    """A group is left out if none of the layers that read it can be refitted."""
    model = widened(copy_of(model)).requires_grad_(False)
    with evaluating(model), opened_attention(model):
        judge = _Judge(model, groups, batches)
        judge.observe(progress)
        orders = {group.root: judge.order(group) for group in counted(groups, "Ranking channels", progress)}
    return {root: order for root, order in orders.items() if order is not None}
