"""Ranking a group's channels by the damage of removing them, given that the layers that read them are refitted.

A group is a set of channels that several layers share, and a reader is a layer that takes them as inputs. The damage is
the relative squared error of the model's output. The groups of a grouped conv are always called "conv groups" here. A
pass is one call of the model, and a tap is one position of a conv's kernel.

The error in a reader's output is weighted by how much the model's output changes with it. That is found by sending
random values backwards through the model. This estimate assumes that errors at different positions are unrelated, so
each group's costs are then scaled to agree with one measurement of the real damage.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paring.algorithms.elimination import Elimination
from paring.calibration.moments import Moments
from paring.calibration.patches import as_rows, from_parts, from_rows, in_parts, output_rows, patches
from paring.graph.calls import call, copy_of, device_of, evaluating, flat_output, widened
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.groups import ChannelGroup, Member, cuts_for
from paring.graph.channels.trials import Ranking, masked
from paring.graph.inputs import Inputs
from paring.graph.trees import finite_or_zero, tensor_list
from paring.graph.weights import groups_of, per_channel
from paring.layers.compressed import CompressedLayer
from paring.layers.watching import hooked
from paring.system.progress import Progress, counted

_STEPS = 32  # a group's channels are removed in at most this many steps
_POSITIONS_FOR_EACH_INPUT = 4  # a layer's Hessian is taken from this many positions (pixels or tokens) for each input,
_FEWEST_POSITIONS = 16384  # but from at least this many in all
_PASS_VALUES = 1 << 20  # the most input values in one pass
_PASS_SAMPLES = 128  # the most samples in one pass
_PASSES_FOR_EACH_GRADIENT = 3  # only one pass in this many is followed by a backward pass
_MEASURED_SAMPLES = 256  # a group's damage is measured on this many samples,
_MEASURED_PASSES = 3  # or on this many passes if those hold fewer
_MOST_INPUTS = 2400  # in a layer with more inputs, the kernel's taps are treated as unrelated
_MOST_OUTPUTS = 4096  # in a layer with more outputs, the outputs' errors are treated as unrelated


class Order(NamedTuple):
    """The order in which a group's channels are removed, and what each removal costs.

    A group consists of `parts` runs of `run` channels, and every run must lose equally many. For example, 64 channels
    that a conv with 4 groups reads are 4 runs of 16.
    """

    channels: Tensor
    """[parts, run]: the channels of each run, counted from the run's start, in the order of their removal."""
    costs: Tensor
    """[run]: the damage that is added by removing the next channel from every run."""


class _Reader:
    """Collects one layer's inputs, and how much the model's output changes with each of the layer's outputs.

    In a large layer, the kernel's taps are treated as unrelated uses of the same channels. That takes only a few
    hundredths of the time.
    """

    def __init__(self, layer: CompressedLayer, passes: int) -> None:
        """Prepare to sample the layer over this number of `passes`. `Moments` sums X'X for the rows X that it gets."""
        self.layer = layer
        fan_in = layer.raw_weight[0].numel()
        taps = layer.raw_weight[0, 0].numel()
        self.takes_taps_apart = fan_in > _MOST_INPUTS and taps > 1
        self.rows_per_patch = taps if self.takes_taps_apart else 1
        positions = max(_POSITIONS_FOR_EACH_INPUT * fan_in // self.rows_per_patch, _FEWEST_POSITIONS)
        self.limit = math.ceil(positions / passes)  # the positions to sample in each pass
        self.inputs = Moments()
        self.gradients = Moments()
        self.sensitivity: Tensor | None = None
        """G'G for the gradients G at the layer's output, or only its diagonal if there are many outputs.

        It stays None if no gradient comes.
        """

    def _blocks(self, rows: Tensor) -> Tensor:
        """Rearrange [conv groups, rows, inputs] into blocks, each of which is solved as a separate problem.

        If the taps are taken apart, each becomes a row of its own. Otherwise `in_parts` splits a very wide layer's
        inputs among several blocks, and leaves any other layer as it is.
        """
        if self.takes_taps_apart:
            return rows.reshape(len(rows), -1, rows.shape[2] // self.rows_per_patch)
        return in_parts(self.layer, rows)

    def _rows(self, blocks: Tensor) -> Tensor:
        """Undo `_blocks`."""
        if self.takes_taps_apart:
            return blocks.reshape(len(blocks), -1, self.rows_per_patch * blocks.shape[2])
        return from_parts(self.layer, blocks)

    def add_input(self, x: Tensor) -> None:
        """Add a sample of the patches of `x`. A patch is the inputs from which one output position is computed."""
        sample = patches(self.layer, x.detach(), limit=math.ceil(self.limit / self.rows_per_patch))
        self.inputs.add(self._blocks(sample))

    def add_gradient(self, gradient: Tensor) -> None:
        """Add the gradient at a sample of the layer's output positions to `sensitivity`."""
        # Only some passes give a gradient, and each of those gives up to four times the usual number of positions.
        rows = output_rows(self.layer, gradient, limit=4 * self.limit)  # [conv groups, positions, outputs]
        rows = rows * (gradient.numel() / rows.numel()) ** 0.5  # the sample stands for all positions
        if rows.shape[2] <= _MOST_OUTPUTS:
            self.gradients.add(rows)
            self.sensitivity = self.gradients.squares
        else:
            diagonal = rows.square().sum(1)
            self.sensitivity = diagonal if self.sensitivity is None else self.sensitivity + diagonal

    def eliminations(self, member: Member) -> list[Elimination]:
        """Return an `Elimination` for each conv group, or for each part of a wide layer.

        An elimination refits the weight while inputs are removed. `member` says which of the layer's input channels
        belong to each channel of the group.
        """
        assert self.sensitivity is not None
        layer = self.layer
        rows = as_rows(layer, layer.masked_weight()).float()  # [conv groups, outputs, inputs]
        # The sensitivity is a matrix for each conv group, or only the diagonals of those.
        weighted = self.sensitivity @ rows if self.sensitivity.dim() == 3 else self.sensitivity[..., None] * rows
        weights = self._blocks(rows)
        weighted = self._blocks(weighted)

        # `columns` gets a row for each channel. It lists the channel's columns, numbered as if all the blocks were laid
        # end to end, and is padded with -1.
        conv_group_size = layer.raw_weight.shape[1]  # in input channels
        block_width = weights.shape[2]
        channels = member.channels[..., None]
        # A channel's first column is the start of its conv group's blocks, plus its place within that conv group.
        columns_per_conv_group = len(weights) // groups_of(layer) * block_width
        starts = channels // conv_group_size * columns_per_conv_group + channels % conv_group_size
        row_width = rows.shape[2] // self.rows_per_patch
        tap_offsets = torch.arange(0, row_width, conv_group_size)  # a channel recurs for each tap in a row
        columns = torch.where(channels >= 0, starts + tap_offsets, -1).flatten(1)

        eliminations = []
        # The inputs are centred, since `refit` makes up for their mean with an intercept.
        for index, covariance in enumerate(self.inputs.covariance(floor=1e-4)):
            block_columns = torch.where(columns // block_width == index, columns % block_width, -1)
            eliminations.append(Elimination(weights[index], weighted[index], covariance, block_columns))
        return eliminations

    def refit(self, eliminations: Sequence[Elimination], undo: ExitStack) -> None:
        """Give the layer its refitted weight and intercept, until `undo` closes."""
        layer = self.layer
        rows = self._rows(torch.stack([elimination.refitted() for elimination in eliminations]))
        mean = self._rows(self.inputs.mean.repeat(1, self.rows_per_patch, 1))
        # The intercept gives back the mean output that the new weight has lost.
        shift = (as_rows(layer, layer.masked_weight()) - rows) @ mean.mT
        undo.callback(layer.write, layer.raw_weight.clone())  # puts the present weight back
        layer.write(from_rows(layer, rows))
        undo.enter_context(layer.register_forward_hook(lambda _, args, output: output + per_channel(shift, layer)))


def _passes(batches: Sequence[Inputs]) -> Iterator[Inputs]:
    """Yield the batches, split so that a backward pass takes little memory. Only a plain tensor can be split."""
    for batch in batches:
        if isinstance(batch, Tensor):
            yield from batch.split(max(min(_PASS_VALUES // batch[0].numel(), _PASS_SAMPLES), 1))
        else:
            yield batch


class _Ranker:
    """Collects every reader's statistics in one walk over the batches, and then orders one group at a time."""

    def __init__(self, model: nn.Module, groups: Sequence[ChannelGroup], batches: Sequence[Inputs]) -> None:
        self.model = model
        self.batches = batches
        first = next(_passes(batches))
        measured = _MEASURED_PASSES  # the number of passes on which the real damage is measured
        if isinstance(first, Tensor):
            measured = min(measured, math.ceil(_MEASURED_SAMPLES / len(first)))
        self.pass_count = sum(1 for _ in _passes(batches))
        """How many passes the statistics are taken from."""
        self.measured_passes = deque(_passes(batches), maxlen=measured)  # the last ones
        # Keep the measured passes out of the statistics, unless there are so few passes that those need them too.
        if self.pass_count >= 4 * measured:
            self.pass_count -= measured

        layers = {name: model.get_submodule(name) for group in groups for name in group.readers}
        self.readers = {
            name: _Reader(layer, self.pass_count)
            for name, layer in layers.items()
            if isinstance(layer, CompressedLayer)
        }
        with Ranking() as ranking:  # this notices calls such as `topk` and `sort`
            gives_floats = any(y.is_floating_point() and y.numel() for y in tensor_list(call(model, first)))
        self.stand_ins: list[_Reader] = []
        """The readers whose outputs are used in place of the model's output.

        They are needed if the model ranks its results, so that the output's size may change, or if the output has no
        gradient.
        """
        if ranking.seen or not gives_floats:
            producers = {name for group in groups for name in group.producers}
            last = [reader for name, reader in self.readers.items() if name not in producers]  # these write no group
            self.stand_ins = last or list(self.readers.values())

    def _output(self, inputs: Inputs) -> Tensor:
        """Return the model's output, or what stands in for it, as one vector."""
        outputs: list[Tensor] = []
        # Multiplying by 1 copies the output, which a later operator may write to.
        with hooked({reader.layer: lambda _, x, y: outputs.append(y.flatten() * 1) for reader in self.stand_ins}):
            output = call(self.model, inputs)
        return torch.cat(outputs) if self.stand_ins else flat_output(output)

    def observe(self, progress: Progress | None) -> None:
        """Collect each reader's inputs and gradients, and the dense outputs. Drop readers that get no gradient."""
        # No parameter needs a gradient. Adding a zero that does makes the backward pass come through each reader.
        zero = torch.zeros((), device=device_of(self.model), requires_grad=True)

        def watch(reader: _Reader, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            reader.add_input(args[0])
            if torch.is_grad_enabled():
                output = output + zero
                output.register_hook(reader.add_gradient)
            return output

        generator = torch.Generator().manual_seed(0)
        with hooked({reader.layer: partial(watch, reader) for reader in self.readers.values()}):
            indices = counted(range(self.pass_count), "Scoring channels", progress)
            for index, inputs in zip(indices, _passes(self.batches), strict=False):
                with torch.set_grad_enabled(index % _PASSES_FOR_EACH_GRADIENT == 0):
                    output = self._output(inputs)
                if output.requires_grad:
                    # These are the random values that are sent backwards. An output that is not finite gets a zero.
                    noise = torch.randn(output.shape, generator=generator).to(output) * output.isfinite()
                    torch.autograd.grad(output, zero, noise, allow_unused=True)  # called only to fire the hooks
        self.readers = {name: reader for name, reader in self.readers.items() if reader.sensitivity is not None}
        self.dense_outputs = self.outputs()

    def outputs(self) -> Tensor:
        """Return the outputs for the measured passes, as one vector."""
        joined = torch.cat([self._output(inputs) for inputs in self.measured_passes])
        return finite_or_zero(joined)

    def _real_damage(self, group: ChannelGroup, gone: Tensor, by_reader: Mapping[str, Sequence[Elimination]]) -> float:
        """Return the output's relative squared error with the channels in `gone` removed and their readers refitted."""
        cuts = cuts_for([group], {group.root: gone})
        # `cuts` has the channels that each module loses, by its side, such as "in" or "out". `masked` acts as if they
        # were gone. Cuts on an "in" side are left out, since the refitted weights already ignore those inputs.
        with masked(self.model, {name: sides for name, sides in cuts.items() if "in" not in sides}) as undo:
            for name, eliminations in by_reader.items():
                self.readers[name].refit(eliminations, undo)
            outputs = self.outputs()
        if outputs.shape != self.dense_outputs.shape:
            return 1.0  # outputs that cannot be compared count as wholly wrong
        return float((outputs - self.dense_outputs).square().sum() / self.dense_outputs.square().sum().clamp_min(1e-30))

    def order(self, group: ChannelGroup) -> Order:
        """Remove the group's cheapest channels step by step, and scale the costs to the damage measured half-way."""
        by_reader = {
            name: self.readers[name].eliminations(member)
            for name, member in group.readers.items()
            if name in self.readers
        }
        eliminations = list(chain(*by_reader.values()))
        run = group.run  # the channels in each of the group's runs; see `Order`
        step = math.ceil(run / _STEPS)  # how many channels each run loses at a time
        gone = torch.zeros(group.parts, run, dtype=torch.bool)
        picks_by_step = []
        costs: list[float] = []  # one for each channel that a run has lost
        scale = None  # measured damage / estimated damage
        for done in range(0, run, step):
            count = min(step, run - done)
            channel_costs = torch.stack([elimination.costs() for elimination in eliminations]).sum(0).cpu()
            # Pick the `count` cheapest channels of each run that are not gone yet.
            picks = channel_costs.reshape(gone.shape).masked_fill(gone, torch.inf).argsort(stable=True)[:, :count]
            picks_by_step.append(picks)
            gone.scatter_(1, picks, True)
            cost = sum(elimination.remove(group.channels_at(picks)) for elimination in eliminations)
            costs += [cost / count] * count
            # Measure once, as soon as half of each run is gone and there is an estimate to compare with.
            if scale is None and 2 * len(costs) >= run and sum(costs) > 0:
                scale = self._real_damage(group, gone.flatten().nonzero()[:, 0], by_reader) / sum(costs)
        return Order(torch.cat(picks_by_step, 1), torch.tensor(costs, dtype=torch.float64) * (scale or 0.0))


def order_by_damage(
    model: nn.Module, groups: Sequence[ChannelGroup], batches: Sequence[Inputs], progress: Progress | None = None
) -> dict[str, Order]:
    """Return each group's order, by the name of its root, which is the first layer that writes its channels.

    A group is left out if none of its readers can be refitted.
    """
    model = widened(copy_of(model)).requires_grad_(False)  # widened from half precision to float32
    # `opened_attention` makes each attention call its inner layers, so that hooks see them.
    with evaluating(model), opened_attention(model):
        ranker = _Ranker(model, groups, batches)
        ranker.observe(progress)
        return {
            group.root: ranker.order(group)
            for group in counted(groups, "Ranking channels", progress)
            if group.readers.keys() & ranker.readers
        }
