"""Measuring on a few samples what each kind of compression saves, and what damage it does before any training.

Damage is the squared error of the model's output, as a share of the dense output's sum of squares. A "cut" is a removal
of whole channels. The search's `Space` has its `goal`, which is "latency" or "size", and in `fixed` the settings that
the user has chosen, which the search must leave alone.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.ranges import calibrate
from paring.config.schema import Config
from paring.errors import ParingError, ParingWarning
from paring.graph.calls import call, copy_of, device_of, evaluating, flat_output, probe
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.edits import Cuts, remove_channels
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.resolution import Windowed
from paring.graph.trees import first_tensor
from paring.graph.weights import WEIGHTED
from paring.layers.adoption import make_compressible
from paring.layers.compressed import compressed_layers
from paring.layers.folds import reestimate_bn
from paring.layers.grids import quantize
from paring.layers.pruners import prune_magnitude
from paring.layers.watching import output_shapes
from paring.methods.blocks.callback import prune_blocks, residual_blocks
from paring.methods.channels.planner import ChannelPlanner
from paring.methods.kd.features import output_and_last_map
from paring.methods.resize.callback import resize_input
from paring.run.context import RunContext
from paring.scoring.scorer import evaluate
from paring.search.recipes import ENDS, SAMPLES, SHRINK_KEYS, Space
from paring.system.files import PlainData
from paring.system.seeding import kept_generators

_MAX_RATIO = 0.95  # a cut may remove at most this share of a group's channels
_CALIBRATION_TOKENS = 16384  # refitting a text model's layers needs so many tokens
_CPU_BATCH = 32  # on a CPU, a larger batch is hardly faster for each sample, and a search has time for few steps
_MACS_FOR_AN_OUTPUT = 100  # writing one output value takes as long as so many MACs
_MACS_FOR_A_LAYER = 500_000  # starting a kernel takes as long as so many MACs
_CHANNELS_STEP = 0.8  # each cut on the channels' curve leaves this share of what the one before it left
_TRIED_SHARE = 0.5  # one cut is really made and scored: the one that leaves about this share of the MACs or weights
# A divergence of one nat between class scores counts as so many points lost. On so few samples, the divergence is far
# steadier than the accuracy.
_POINTS_FOR_A_NAT = 25
_WINDOW_SCALES = (0.33, 0.2, 0.14, 0.09)  # the shares of its padding that a model of speech may keep
Curve = list[list[float]]
"""The points of one kind of change, each as [setting, share of the cost, damage]."""


def _scales(side: int) -> list[float]:
    """Return the scales to try for images whose shorter side is `side`.

    The new sides are multiples of a power of two, so that strides divide them well. For a side of 224 that `unit` is
    32, and the new sides are 192, 160 and 128.
    """
    unit = 2 ** max(int(math.log2(side / 5)), 0)
    sizes = {unit * round(side * share / unit) for share in (5 / 6, 2 / 3, 1 / 2)}
    return [round(size / side, 4) for size in sorted(sizes, reverse=True) if 4 <= size < side]


def _cost(model: nn.Module, example: Inputs, goal: str) -> float:
    """Return the model's number of parameters if the goal is size, and otherwise its estimated time, in MACs.

    A narrow model spends little of its time on arithmetic, so writing outputs and starting kernels are counted too.
    """
    if goal == "size":
        return sum(parameter.numel() for parameter in model.parameters())
    with opened_attention(model):  # makes attention call its inner layers, so that hooks see their outputs
        layers = [layer for layer in compressed_layers(model).values() if isinstance(layer, WEIGHTED)]
        calls: list[tuple[Any, torch.Size]] = output_shapes(model, example, layers)
    # Each output value takes one MAC for each weight of its channel.
    costs = (
        shape.numel() * (layer.raw_weight[0].numel() + _MACS_FOR_AN_OUTPUT) + _MACS_FOR_A_LAYER
        for layer, shape in calls
    )
    return sum(costs) or 1  # never 0, since other costs are divided by it


def _points_lost(run: RunContext, dense: nn.Module, models: Iterable[nn.Module]) -> Iterator[float]:
    """Yield the points of the score, such as percentage points of accuracy, that each model loses against `dense`.

    They are measured on validation samples, since a cut does less harm on samples that the model was trained on.
    """
    scorer = run.scorer()
    metric = scorer.metric
    inputs, targets = zip(*run.data.validation_sample(SAMPLES), strict=True)
    with evaluating(dense):
        dense_outputs = [call(dense, x) for x in inputs]
    for model in models:
        with evaluating(model):
            scores = evaluate(scorer, (call(model, x) for x in inputs), targets, dense_outputs)
        # A scorer without an `imitation` has class scores. The lost points are then estimated from their divergence.
        if metric.is_share and not hasattr(scorer, "imitation"):
            yield _POINTS_FOR_A_NAT * scores["divergence"]
        else:
            yield metric.lost(evaluate(scorer, dense_outputs, targets)[metric.name], scores[metric.name])


def _calibration_samples(config: Config, batches: list[Inputs]) -> int:
    """Return how many samples a trial calibrates on, which is never more than `calibration.samples`.

    It is usually `SAMPLES`. If the samples are short texts, it is as many as it takes to hold `_CALIBRATION_TOKENS`.
    """
    tensors = [first_tensor(inputs) for inputs in batches]
    samples = SAMPLES
    if not tensors[0].is_floating_point():  # the inputs are the token ids of texts
        tokens_per_sample = sum(map(torch.numel, tensors)) / sum(map(len, tensors))
        samples = max(round(_CALIBRATION_TOKENS / tokens_per_sample), SAMPLES)
    return min(samples, config.calibration.samples)


def _step_seconds(model: nn.Module, inputs: Inputs, *, in_bfloat16: bool) -> float:
    """Return the seconds of a forward and a backward pass, in bfloat16 if asked. The best of three counts."""
    times = []
    device = device_of(model)
    for _ in range(3):
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
            loss = flat_output(call(model, inputs)).float().square().mean()
        loss.backward()
        float(next(model.parameters()).detach().sum())  # reading a value waits until a GPU has finished
        times.append(time.perf_counter() - began)
    return min(times)


def _has_bfloat16_kernels() -> bool:
    """Return whether the CPU has bfloat16 kernels. Apple's builds of torch lack oneDNN, and its operator to ask."""
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _training_settings(run: RunContext, dense: nn.Module, space: Space) -> PlainData:
    """Return the batch size and the precision with which trials train, and how long the dense model's step takes."""
    config = run.config
    on_cpu = device_of(dense).type == "cpu"
    may_set_batch_size = not space.fixed & {"data.batch_size", "data.tuning_batch_size"}
    batch_size = None  # which leaves it as the config has it
    if on_cpu and may_set_batch_size and (run.data.batch_size or 0) > _CPU_BATCH:
        batch_size = _CPU_BATCH
    data = run.data.in_batches_of(batch_size or config.data.tuning_batch_size)
    first_batches = [x for x, _ in islice(data.training(config.seed, 0), 9)]  # the first nine of epoch 0
    first_batches.sort(key=lambda x: first_tensor(x).numel())
    inputs = first_batches[len(first_batches) // 2]  # the one of median size, since texts differ in length
    model = copy_of(dense).train()
    with kept_generators():
        float_seconds = _step_seconds(model, inputs, in_bfloat16=False)
        bfloat16_seconds = math.inf
        if on_cpu and "trainer.precision" not in space.fixed and _has_bfloat16_kernels():
            with suppress(RuntimeError):  # an operator that has no such kernel
                bfloat16_seconds = _step_seconds(model, inputs, in_bfloat16=True)
    in_bfloat16 = bfloat16_seconds < 0.75 * float_seconds  # only if it is clearly faster
    return {
        "batch_size": batch_size,
        "precision": "bf16-mixed" if in_bfloat16 else None,
        "step_seconds": bfloat16_seconds if in_bfloat16 else float_seconds,
        "steps_per_epoch": max(data.batch_count("train") // config.trainer.accumulate_grad_batches, 1),
    }


def _learning_rate(config: Config, dense: nn.Module) -> float:
    """Return the trials' base learning rate: high for a model with batch norms, else lowest if it is pretrained."""
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in dense.modules()):
        return 2e-3
    return 1e-4 if config.model.pretrained else 5e-4


def _round_to(dense: nn.Module, goal: str) -> int:
    """Return the multiple to which a cut rounds each layer's number of channels, to fill the kernels' vectors."""
    channel_counts = sorted(len(layer.raw_weight) for layer in make_compressible(dense).values())
    if goal == "latency" and channel_counts[len(channel_counts) // 2] >= 64:  # the median layer is wide
        return 16
    return 8 if max(channel_counts) > 32 else 4


class _Survey:
    """Tries each kind of change on copies of the `dense` model."""

    def __init__(self, run: RunContext, dense: nn.Module, space: Space) -> None:
        self.run = run
        self.dense = dense
        self.space = space
        config = run.config
        data = run.data
        faster_layout(dense.to(run.device).eval(), data.example)  # changes the model's memory format in place
        samples = min(2 * data.judged_samples, config.calibration.samples)  # which is usually `SAMPLES`
        self.batches = [inputs for inputs, _ in data.calibration(config.seed, samples)]
        first_batch = self.batches[0]
        self.judged_batches = self.batches[: math.ceil(data.judged_samples / len(first_tensor(first_batch)))]
        self.example = first_batch[:2] if isinstance(first_batch, Tensor) else first_batch  # a small input to trace
        make_compressible(dense, self.example)
        self.timed_batch = run.sample(dense, config.export.latency_batch)
        self.dense_cost = _cost(dense, self.timed_batch, space.goal)
        self.dense_outputs = self._outputs(dense)

    def _outputs(self, model: nn.Module) -> Tensor:
        """Return the model's outputs on the batches that measure damage, as one tensor."""
        return torch.cat([probe(model, inputs) for inputs in self.judged_batches])

    def _cost_share(self, model: nn.Module) -> float:
        return _cost(model, self.timed_batch, self.space.goal) / self.dense_cost

    def _cost_after(self, cuts: Cuts) -> float:
        model = copy_of(self.dense)
        remove_channels(model, cuts)
        return self._cost_share(model)

    def _curve(self, change: Callable[[nn.Module, Any], object], settings: Iterable[float]) -> Curve:
        """Return a point for each setting that the model allows. `change(model, setting)` alters a copy in place."""
        curve = []
        for setting in settings:
            with suppress(ParingError):  # the model does not allow this setting
                model = copy_of(self.dense)
                change(model, setting)
                error = self._outputs(model) - self.dense_outputs
                damage = float(error.square().sum() / self.dense_outputs.square().sum())
                curve.append([setting, self._cost_share(model), min(damage, 10.0)])  # capped for a ruined model
        return curve

    def _resize(self, model: nn.Module, scale: float) -> None:
        resize_input(model, self.example, scale, self.judged_batches)

    def _prune(self, model: nn.Module, sparsity: float) -> None:
        prune_magnitude(model, sparsity, exclude=ENDS)
        reestimate_bn(model, self.judged_batches)

    def _quantize(self, model: nn.Module, bits: int) -> None:
        # `ENDS` are the first and the last layer, which a search neither prunes nor rounds to under 7 bits.
        ends = {end: {"weight_bits": 7} for end in ENDS}
        quantize(model, weight_bits=bits, activation_bits=None, weight_quantize_type="fixed", overrides=ends)
        calibrate(model, [self.example], method="mse")
        reestimate_bn(model, self.judged_batches)

    def _channels(self, planner: ChannelPlanner) -> Curve:
        """Return the curve of removing ever more channels.

        Its setting is the share of the MACs or weights that is asked for. Each point has a fourth value, which is the
        share of the MACs that is really left.
        """
        share_left = planner.macs_left if self.space.goal == "latency" else planner.weights_left
        curve: Curve = []
        for step in range(1, 25):
            share = float(f"{_CHANNELS_STEP**step:.2g}")  # two significant digits: 0.8, 0.64, 0.51 and so on
            # This is how many channels to remove from each group of layers that share their channels.
            cut_counts = planner.by_score(share_left, share)
            if cut_counts is None:  # no cut leaves so little
                break
            cut_cost = self._cost_after(planner.cuts(cut_counts))
            if not curve or cut_cost < curve[-1][1]:  # it is cheaper than the point before
                damage = sum(planner.damage(group, count) for group, count in cut_counts.items())
                curve.append([share, cut_cost, damage, planner.macs_left(cut_counts)])
        return curve

    def _add_channels(self, facts: PlainData) -> None:
        """Add the channels' curve to `facts`.

        If there are labels, one of its cuts is also made and scored without training. `facts["untrained"]` then has
        that cut's damage and the points that it lost, from which the search estimates what other cuts will lose.
        """
        planner = ChannelPlanner(
            copy_of(self.dense),
            self.example,
            score="obs",
            round_to=facts["round_to"],
            max_ratio=_MAX_RATIO,
            inputs=self.batches,
            progress=lambda *_: None,
        )
        facts["channels"] = curve = self._channels(planner)
        if curve and not self.run.imitates:
            share, _, damage, _ = min(curve, key=lambda point: abs(point[0] - _TRIED_SHARE))
            # This cuts `planner.model` in place, and refits its remaining weights on the batches.
            planner.cut(planner.for_share(SHRINK_KEYS[self.space.goal], share), self.batches)
            (drop,) = _points_lost(self.run, self.dense, [planner.model])
            facts["untrained"] = [damage, drop]

    def _add_windows(self, facts: PlainData) -> None:
        """Add the curve of shortening the window, which is the length to which a model of speech pads its input.

        `facts["windows"]` also gets a pair for each scale: the scale, and the points that it loses without training.
        """
        facts["scale"] = self._curve(self._resize, _WINDOW_SCALES)
        models = [copy_of(self.dense) for _ in _WINDOW_SCALES]
        for model, scale in zip(models, _WINDOW_SCALES, strict=True):
            self._resize(model, scale)
        facts["windows"] = list(zip(_WINDOW_SCALES, _points_lost(self.run, self.dense, models), strict=True))

    def _blocks(self) -> Curve:
        """Return the curve of removing up to two thirds of the residual blocks, the least harmful first."""
        batches = self.judged_batches[: math.ceil(len(self.judged_batches) / 2)]
        edits = residual_blocks(self.dense, batches[0])  # for each block's name, the edit that removes the block
        count = 2 * len(edits) // 3
        damages = prune_blocks(copy_of(self.dense), batches, count=count, refit=False) if count else {}
        # `damages` has the output's error after each removal, in their order. The point for `number` blocks has the
        # cost without the first `number` of them, and the largest error up to there.
        curve: Curve = []
        for number, damage in enumerate(accumulate(damages.values(), max), 1):
            # An edit comes with a list of channels, which is empty where a whole block goes.
            cost = self._cost_after({name: {edits[name]: []} for name in list(damages)[:number]})
            curve.append([number, cost, damage])
        return curve

    def add_curves(self, facts: PlainData) -> None:
        """Add a curve for each kind of change that serves the goal, and that the user has left to the search."""
        space = self.space
        example = self.example
        if space.goal == "latency" and space.varies("resize"):
            if isinstance(self.dense, Windowed):
                self._add_windows(facts)
            elif isinstance(example, Tensor) and example.dim() == 4:
                facts["scale"] = self._curve(self._resize, _scales(min(example.shape[2:])))
        # Zeros and narrow weights are tried only for a smaller file, and only if the target stores them in fewer bytes.
        stores_fewer_bytes = space.goal == "size" and self.run.target.packs_bits
        if stores_fewer_bytes and space.varies("prune"):
            facts["sparsity"] = self._curve(self._prune, (0.5, 0.7, 0.85))
        if stores_fewer_bytes and space.varies("quant"):
            facts["bits"] = self._curve(self._quantize, (5, 4, 3, 2))
        if space.varies("shrink"):
            with suppress(ParingError):  # the model has no channels to cut
                self._add_channels(facts)
            # A user who has chosen `shrink=channels` leaves its depth to the search, but rules out removing blocks.
            if "shrink" not in space.fixed:
                with suppress(ParingError):  # the model has no blocks to remove
                    facts["blocks"] = self._blocks()
        if "windows" in facts and "untrained" in facts:
            # At equal damage, a shorter window changes the model's text far less than a cut does. So each window's
            # damage, which is item 2 of its point, is lowered to that of a cut which would lose as many points.
            cut_damage, cut_drop = facts["untrained"]
            for point, (_, drop) in zip(facts["scale"], facts["windows"], strict=True):
                point[2] = min(point[2], cut_damage * drop / max(cut_drop, 1e-9))


def survey(run: RunContext, dense: nn.Module, space: Space) -> PlainData:
    """Return the facts from which a search plans its trials."""
    began = time.perf_counter()
    surveyor = _Survey(run, dense, space)
    forward_began = time.perf_counter()
    with evaluating(dense):
        output, last_map = output_and_last_map(dense, surveyor.judged_batches[0])
    facts: PlainData = {
        "forward_seconds": time.perf_counter() - forward_began,
        **_training_settings(run, dense, space),
        # Whether to distil the last pooled feature map too. Not in a detector or a segmenter, whose output has more
        # axes: there that map is only a gate's input, and matching it holds the training back.
        "features": last_map is not None and first_tensor(output).dim() == 2,
        "samples": _calibration_samples(run.config, surveyor.batches),
        "imitates": run.imitates,
        "lr": _learning_rate(run.config, dense),
        "round_to": _round_to(dense, space.goal),
        "max_ratio": _MAX_RATIO,
        # A curve stays empty if `add_curves` does not measure it.
        **{name: [] for name in ("scale", "channels", "blocks", "sparsity", "bits")},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)
        surveyor.add_curves(facts)
    return facts | {"seconds": time.perf_counter() - began}
