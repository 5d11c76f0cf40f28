"""What each kind of compression saves, and what it costs before any training, from a small sample.

Damage is the share of the output's energy that is lost.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.ranges import calibrate
from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError, ParingWarning
from paring.graph.calls import call, copy_of, device_of, evaluating, flat_output, probe
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.edits import Cuts, remove_channels
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.trees import first_tensor
from paring.graph.weights import WEIGHTED
from paring.layers.adoption import make_compressible
from paring.layers.compressed import compressed_layers
from paring.layers.folds import reestimate_bn
from paring.layers.grids import quantize
from paring.layers.pruners import prune_magnitude
from paring.methods.blocks.callback import prune_blocks, residual_blocks
from paring.methods.channels.planner import ChannelPlanner
from paring.methods.kd.features import with_last_map
from paring.methods.resize.callback import resize_input
from paring.run.context import RunContext
from paring.scoring.scorer import Scorer, evaluate
from paring.search.recipes import ENDS, SAMPLES, Space
from paring.system.files import PlainData
from paring.system.seeding import kept_generators

_JUDGED_SAMPLES = 128  # on which each change's damage is measured
_MAX_RATIO = 0.95  # of a group's channels, that a cut may take
_CALIBRATION_TOKENS = 16384  # that a text model's layers need to be refitted
_CPU_BATCH = 32  # a CPU is hardly faster for each sample with more, and minutes allow few steps
_MACS_FOR_AN_OUTPUT = 100  # that take as long as writing one value
_MACS_FOR_A_LAYER = 500_000  # that take as long as starting a kernel
_STEP = 0.8  # from one share of the channels to the next
_TRIED_SHARE = 0.5  # of the one cut that is made and scored
_POINTS_FOR_A_NAT = 25  # of divergence between class scores, which is far steadier than the accuracy of so few samples
Curve = list[list[float]]
"""The points of one kind of change, each as [setting, share of the cost, damage]."""


def _scales(side: int) -> list[float]:
    """Return shares of an image's side that give sizes which strides divide well."""
    unit = 2 ** max(int(math.log2(side / 5)), 0)
    sizes = {unit * round(side * share / unit) for share in (5 / 6, 2 / 3, 1 / 2)}
    return [round(size / side, 4) for size in sorted(sizes, reverse=True) if 4 <= size < side]


def _cost(model: nn.Module, example: Inputs, goal: str) -> float:
    """Return the model's weights, or its time in units of a MAC. A narrow model spends little of that on arithmetic."""
    if goal == "size":
        return sum(parameter.numel() for parameter in model.parameters())
    costs: list[int] = []

    def count(layer: Any, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            costs.append(output.numel() * (layer.raw_weight[0].numel() + _MACS_FOR_AN_OUTPUT) + _MACS_FOR_A_LAYER)

    with ExitStack() as hooks, opened_attention(model):
        for layer in compressed_layers(model).values():
            if isinstance(layer, WEIGHTED):
                hooks.enter_context(layer.register_forward_hook(count))
        probe(model, example)
    return sum(costs) or 1


def _channels(planner: ChannelPlanner, goal: str, cost: Callable[[Cuts], float]) -> Curve:
    """Return the curve of ever deeper cuts. Each point also has the share of the MACs that is left."""
    left = planner.macs_left if goal == "latency" else planner.weights_left
    curve: Curve = []
    for step in range(1, 25):
        share = float(f"{_STEP**step:.2g}")
        counts = planner.by_score(left, share)
        if counts is None:
            break
        own_cost = cost(planner.cuts(counts))
        if not curve or own_cost < curve[-1][1]:
            damage = sum(planner.damage(root, count) for root, count in counts.items())
            curve.append([share, own_cost, damage, planner.macs_left(counts)])
    return curve


def _blocks(dense: nn.Module, batches: list[Inputs], cost: Callable[[Cuts], float]) -> Curve:
    """Return the curve of removing up to two thirds of the residual blocks, the least harmful first."""
    edits = residual_blocks(dense, batches[0])
    count = 2 * len(edits) // 3
    damages = prune_blocks(copy_of(dense), batches, count=count, refit=False) if count else {}
    return [
        [number, cost({name: {edits[name]: []} for name in list(damages)[:number]}), damage]
        for number, damage in enumerate(accumulate(damages.values(), max), 1)
    ]


def _lost(task: Scorer, data: Data, dense: nn.Module, model: nn.Module) -> float:
    """Return the points that `model` loses on validation samples. On those that were learned, a cut does less harm."""
    inputs, targets = zip(*data.validation_sample(SAMPLES), strict=True)
    with evaluating(dense), evaluating(model):
        outputs = [call(dense, x) for x in inputs]
        scores = evaluate(task, (call(model, x) for x in inputs), targets, outputs)
    if task.metric.is_share and not hasattr(task, "imitation"):
        return _POINTS_FOR_A_NAT * scores["divergence"]
    return task.metric.lost(evaluate(task, outputs, targets)[task.metric.name], scores[task.metric.name])


def _calibration_samples(config: Config, batches: list[Inputs]) -> int:
    """Return how many samples a trial calibrates on. They are few, unless its texts are too short to refit on."""
    tensors = [first_tensor(inputs) for inputs in batches]
    length = math.inf if tensors[0].is_floating_point() else sum(map(torch.numel, tensors)) / sum(map(len, tensors))
    return min(max(round(_CALIBRATION_TOKENS / length), SAMPLES), config.calibration.samples)


def _step_seconds(model: nn.Module, inputs: Inputs, *, halved: bool) -> float:
    """Return the seconds of a forward and a backward pass, in bfloat16 if `halved`."""
    times, device = [], device_of(model)
    for _ in range(3):
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=halved):
            loss = flat_output(call(model, inputs)).float().square().mean()
        loss.backward()
        float(next(model.parameters()).detach().sum())  # which waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)


def _has_bfloat16_kernels() -> bool:
    """Apple's builds of torch have no oneDNN, and so not even the operator that asks."""
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _training(config: Config, data: Data, dense: nn.Module, space: Space) -> PlainData:
    """Return the batch size and the precision with which trials train, and how long the dense model's step takes."""
    on_cpu = device_of(dense).type == "cpu"
    is_free = not space.fixed & {"data.batch_size", "data.tuning_batch_size"}
    batch_size = _CPU_BATCH if on_cpu and is_free and (data.batch_size or 0) > _CPU_BATCH else None
    data = data.in_batches_of(batch_size or config.data.tuning_batch_size)
    some = sorted((x for x, _ in islice(data.training(config.seed, 0), 9)), key=lambda x: first_tensor(x).numel())
    model, inputs = copy_of(dense).train(), some[len(some) // 2]  # texts differ in length
    with kept_generators():
        full, half = _step_seconds(model, inputs, halved=False), math.inf
        if on_cpu and "trainer.precision" not in space.fixed and _has_bfloat16_kernels():
            with suppress(RuntimeError):  # an operator that has no such kernel
                half = _step_seconds(model, inputs, halved=True)
    halved = half < 0.75 * full
    return {
        "batch_size": batch_size,
        "precision": "bf16-mixed" if halved else None,
        "step_seconds": half if halved else full,
        "steps_per_epoch": max(data.batch_count("train") // config.trainer.accumulate_grad_batches, 1),
    }


def _learning_rate(config: Config, dense: nn.Module) -> float:
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in dense.modules()):
        return 2e-3
    return 1e-4 if config.model.pretrained else 5e-4


def _round_to(dense: nn.Module, goal: str) -> int:
    """Return the multiple to which cut widths are rounded, for the sake of the kernels' vectors."""
    widths = sorted(len(layer.raw_weight) for layer in make_compressible(dense).values())
    if goal == "latency" and widths[len(widths) // 2] >= 64:
        return 16
    return 8 if widths[-1] > 32 else 4


class _Survey:
    """Tries each kind of change on copies of the `dense` model."""

    def __init__(self, run: RunContext, dense: nn.Module, space: Space) -> None:
        self.run, self.dense, self.space = run, dense, space
        config, data = run.config, run.data
        faster_layout(dense.to(run.device).eval(), data.example)
        self.batches = [inputs for inputs, _ in data.calibration(config.seed, min(SAMPLES, config.calibration.samples))]
        self.few = self.batches[: math.ceil(_JUDGED_SAMPLES / len(first_tensor(self.batches[0])))]
        self.example = self.few[0][:2] if isinstance(self.few[0], Tensor) else self.few[0]
        make_compressible(dense, self.example)
        self.timed_batch = run.sample(dense, config.export.latency_batch)
        self.dense_cost = _cost(dense, self.timed_batch, space.goal)
        self.expected = self._outputs(dense)

    def _outputs(self, model: nn.Module) -> Tensor:
        return torch.cat([probe(model, inputs) for inputs in self.few])

    def _cost_share(self, model: nn.Module) -> float:
        return _cost(model, self.timed_batch, self.space.goal) / self.dense_cost

    def _cost_after(self, cuts: Cuts) -> float:
        model = copy_of(self.dense)
        remove_channels(model, cuts)
        return self._cost_share(model)

    def _curve(self, change: Callable[[nn.Module, Any], object], settings: Iterable[float]) -> Curve:
        """Return a point for each setting that the model allows."""
        curve = []
        for setting in settings:
            with suppress(ParingError):
                model = copy_of(self.dense)
                change(model, setting)
                damage = float((self._outputs(model) - self.expected).square().sum() / self.expected.square().sum())
                curve.append([setting, self._cost_share(model), min(damage, 10.0)])
        return curve

    def _resize(self, model: nn.Module, scale: float) -> None:
        resize_input(model, self.example, scale, self.few)

    def _prune(self, model: nn.Module, sparsity: float) -> None:
        prune_magnitude(model, sparsity, exclude=ENDS)
        reestimate_bn(model, self.few)

    def _round(self, model: nn.Module, bits: int) -> None:
        ends = {end: {"weight_bits": 7} for end in ENDS}
        quantize(model, weight_bits=bits, activation_bits=None, weight_quantize_type="fixed", overrides=ends)
        calibrate(model, [self.example], method="mse")
        reestimate_bn(model, self.few)

    def _add_channels(self, facts: PlainData) -> None:
        """Add the curve of channels, and the damage and the drop of one cut that is made and scored."""
        goal = self.space.goal
        planner = ChannelPlanner(
            copy_of(self.dense),
            self.example,
            score="obs",
            round_to=facts["round_to"],
            max_ratio=_MAX_RATIO,
            inputs=self.batches,
            progress=lambda *_: None,
        )
        facts["channels"] = _channels(planner, goal, self._cost_after)
        if facts["channels"] and not self.run.imitates:
            share, _, damage, _ = min(facts["channels"], key=lambda point: abs(point[0] - _TRIED_SHARE))
            planner.cut(planner.for_share("macs" if goal == "latency" else "weights", share), self.batches)
            facts["untrained"] = [damage, _lost(self.run.scorer(), self.run.data, self.dense, planner.model)]

    def add_curves(self, facts: PlainData) -> None:
        """Add a curve for each kind of change that serves the goal, and that the user has left to the search."""
        space, example = self.space, self.example
        if space.goal == "latency" and space.varies("resize") and isinstance(example, Tensor) and example.dim() == 4:
            facts["scale"] = self._curve(self._resize, _scales(min(example.shape[2:])))
        packs = space.goal == "size" and not self.run.target.products_only
        if packs and space.varies("prune"):
            facts["sparsity"] = self._curve(self._prune, (0.5, 0.7, 0.85))
        if packs and space.varies("quant"):
            facts["bits"] = self._curve(self._round, (5, 4, 3, 2))
        if space.varies("shrink"):
            with suppress(ParingError):  # the model has no channels to cut
                self._add_channels(facts)
        if space.varies("shrink") and "shrink" not in space.fixed:
            with suppress(ParingError):  # it has no blocks to remove
                facts["blocks"] = _blocks(self.dense, self.few[: math.ceil(len(self.few) / 2)], self._cost_after)


def survey(run: RunContext, dense: nn.Module, space: Space) -> PlainData:
    """Return the facts from which a search plans its trials."""
    began = time.perf_counter()
    trials = _Survey(run, dense, space)
    forward_began = time.perf_counter()
    with evaluating(dense):
        output, last_map = with_last_map(dense, trials.few[0])
    facts: PlainData = {
        "forward_seconds": time.perf_counter() - forward_began,
        **_training(run.config, run.data, dense, space),
        # What a detector or a segmenter pools last is a gate's input, and matching that holds the training back.
        "features": last_map is not None and first_tensor(output).dim() == 2,
        "samples": _calibration_samples(run.config, trials.batches),
        "imitates": run.imitates,
        "lr": _learning_rate(run.config, dense),
        "round_to": _round_to(dense, space.goal),
        "max_ratio": _MAX_RATIO,
        **{name: [] for name in ("scale", "channels", "blocks", "sparsity", "bits")},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)
        trials.add_curves(facts)
    return facts | {"seconds": time.perf_counter() - began}
