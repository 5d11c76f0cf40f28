"""What each kind of compression saves, and what it costs before any training, from a small sample.

Damage is the share of the output's energy that is lost. A curve is a list of [setting, share of the cost, damage].
"""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.ranges import calibrate
from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError, ParingWarning
from paring.graph.axes import of_size
from paring.graph.calls import call, copy_of, device_of, evaluating, flat_output, probe
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.edits import Cuts, remove_channels
from paring.graph.devices import main_device
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.trees import first_tensor
from paring.graph.weights import WEIGHTED
from paring.layers.adoption import adopt
from paring.layers.compressed import compressed_layers
from paring.layers.folds import reestimate_bn
from paring.layers.grids import quantize
from paring.layers.pruners import prune_magnitude
from paring.methods.blocks.callback import prune_blocks, residual_blocks
from paring.methods.channels.planner import ChannelPlanner
from paring.methods.kd.features import with_last_map
from paring.methods.resize.callback import resize_input
from paring.plugins.registry import TARGETS
from paring.run.context import RunContext
from paring.scoring.scorer import Scorer, evaluate
from paring.search.recipes import ENDS, SAMPLES, Space
from paring.system.seeding import kept_generators

_JUDGED, _MAX_RATIO, _TOKENS = 128, 0.95, 16384
_CPU_BATCH = 32  # a CPU is hardly faster for each sample with more, and minutes allow few steps
_FOR_AN_OUTPUT, _FOR_A_LAYER = 100, 500_000  # the MACs that take as long as writing a value, and as starting a kernel
_STEP = 0.8  # from one share of the channels to the next
_TRIED_SHARE = 0.5  # of the one cut that is made and scored
_POINTS_FOR_A_NAT = 25  # of divergence between class scores, which is far steadier than the accuracy of so few samples


def _scales(side: int) -> list[float]:
    """Sizes that strides divide well."""
    unit = 2 ** max(int(math.log2(side / 5)), 0)
    sizes = {unit * round(side * share / unit) for share in (5 / 6, 2 / 3, 1 / 2)}
    return [round(size / side, 4) for size in sorted(sizes, reverse=True) if 4 <= size < side]


def _cost(model: nn.Module, example: Inputs, goal: str) -> float:
    """Return its weights, or the time of one sample in MACs. In a narrow model, most of that is not arithmetic."""
    if goal == "size":
        return sum(parameter.numel() for parameter in model.parameters())
    costs: list[int] = []

    def count(layer: Any, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            costs.append(output.numel() * (layer.raw_weight[0].numel() + _FOR_AN_OUTPUT) + _FOR_A_LAYER)

    with ExitStack() as hooks, opened_attention(model):
        for layer in (layer for layer in compressed_layers(model).values() if isinstance(layer, WEIGHTED)):
            hooks.enter_context(layer.register_forward_hook(count))
        probe(model, example)
    return sum(costs) or 1


def _channels(planner: ChannelPlanner, goal: str, cost: Callable[[Cuts], float]) -> list[list[float]]:
    left, curve = planner.macs_left if goal == "latency" else planner.weights_left, list[list[float]]()
    for step in range(1, 25):
        if (counts := planner.by_score(left, share := float(f"{_STEP**step:.2g}"))) is None:
            break
        point = [share, cost(planner.cuts(counts)), sum(planner.damage(root, count) for root, count in counts.items())]
        if not curve or point[1] < curve[-1][1]:
            curve.append([*point, planner.macs_left(counts)])
    return curve


def _blocks(dense: nn.Module, batches: list[Inputs], cost: Callable[[Cuts], float]) -> list[list[float]]:
    count = 2 * len(edits := residual_blocks(dense, batches[0])) // 3
    found = prune_blocks(copy_of(dense), batches, count=count, refit=False) if count else {}
    return [
        [number, cost({name: {edits[name]: []} for name in list(found)[:number]}), damage]
        for number, damage in enumerate(accumulate(found.values(), max), 1)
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
    """Return how many a trial takes. Seconds are worth more in training, unless texts are too short to refit on."""
    tensors = [first_tensor(inputs) for inputs in batches]
    length = math.inf if tensors[0].is_floating_point() else sum(map(torch.numel, tensors)) / sum(map(len, tensors))
    return min(max(round(_TOKENS / length), SAMPLES), config.calibration.samples)


def _step_seconds(model: nn.Module, inputs: Inputs, *, halved: bool) -> float:
    """Of a forward and a backward pass."""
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


def _training(config: Config, data: Data, dense: nn.Module, space: Space) -> dict[str, Any]:
    """The batch size and the precision with which trials train, and how long the dense model's step then takes."""
    on_cpu, batch = device_of(dense).type == "cpu", None
    if (
        on_cpu
        and (data.batch_size or 0) > _CPU_BATCH
        and not space.fixed & {"data.batch_size", "data.tuning_batch_size"}
    ):
        batch = _CPU_BATCH
    data = data.in_batches_of(batch or config.data.tuning_batch_size)
    some = sorted((x for x, _ in islice(data.training(config.seed, 0), 9)), key=lambda x: first_tensor(x).numel())
    model, inputs = copy_of(dense).train(), some[len(some) // 2]  # texts differ in length
    with kept_generators():
        full, half = _step_seconds(model, inputs, halved=False), math.inf
        if on_cpu and "trainer.precision" not in space.fixed and _has_bfloat16_kernels():
            with suppress(RuntimeError):  # an operator that has no such kernel
                half = _step_seconds(model, inputs, halved=True)
    halved = half < 0.75 * full
    return {
        "batch_size": batch,
        "precision": "bf16-mixed" if halved else None,
        "step_seconds": half if halved else full,
        "steps_per_epoch": max(data.batch_count("train") // config.trainer.accumulate_grad_batches, 1),
    }


def survey(run: RunContext, dense: nn.Module, space: Space) -> dict[str, Any]:
    config, data, task = run.config, run.data, run.scorer()
    began = time.perf_counter()
    faster_layout(dense.to(main_device(config.trainer)).eval(), data.example)
    batches = [inputs for inputs, _ in data.calibration(config.seed, min(SAMPLES, config.calibration.samples))]
    few = batches[: -(-_JUDGED // len(first_tensor(batches[0])))]
    example = few[0][:2] if isinstance(few[0], Tensor) else few[0]
    layers, one = adopt(dense, example), of_size(dense, data.typical, config.export.latency_batch)
    whole = _cost(dense, one, space.goal)
    expected = torch.cat([probe(dense, inputs) for inputs in few])
    timed = time.perf_counter()
    with evaluating(dense):
        output, last_map = with_last_map(dense, few[0])
    widths = sorted(len(layer.raw_weight) for layer in layers.values())
    normalised = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in dense.modules())
    facts: dict[str, Any] = {
        "forward_seconds": time.perf_counter() - timed,
        **_training(config, data, dense, space),
        # What a detector or a segmenter pools last is a gate's input, and matching that holds the training back.
        "features": last_map is not None and first_tensor(output).dim() == 2,
        "samples": _calibration_samples(config, batches),
        "imitates": run.imitates,
        "lr": 2e-3 if normalised else 1e-4 if config.model.pretrained else 5e-4,
        "round_to": 16 if space.goal == "latency" and widths[len(widths) // 2] >= 64 else 8 if widths[-1] > 32 else 4,
        "max_ratio": _MAX_RATIO,
        **{name: [] for name in ("scale", "channels", "blocks", "sparsity", "bits")},
    }

    def add(name: str, setting: float, change: Callable[[nn.Module], object]) -> None:
        with suppress(ParingError):  # the model does not allow it
            change(model := copy_of(dense))
            errors = torch.cat([probe(model, inputs) for inputs in few]) - expected
            share = _cost(model, one, space.goal) / whole
            facts[name].append([setting, share, min(float(errors.square().sum() / expected.square().sum()), 10.0)])

    def cost_after(cuts: Cuts) -> float:
        remove_channels(model := copy_of(dense), cuts)
        return _cost(model, one, space.goal) / whole

    def pruned(model: nn.Module, sparsity: float) -> None:
        prune_magnitude(model, sparsity, exclude=ENDS)
        reestimate_bn(model, few)

    def rounded(model: nn.Module, bits: int) -> None:
        ends = {end: {"weight_bits": 7} for end in ENDS}
        quantize(model, weight_bits=bits, activation_bits=None, weight_quantize_type="fixed", overrides=ends)
        calibrate(model, [example], method="mse")
        reestimate_bn(model, few)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)
        if space.goal == "latency" and space.varies("resize") and isinstance(example, Tensor) and example.dim() == 4:
            for scale in _scales(min(example.shape[2:])):
                add("scale", scale, lambda model, scale=scale: resize_input(model, example, scale, few))  # type: ignore[misc]
        packs = space.goal == "size" and not TARGETS[config.target].products_only
        for sparsity in (0.5, 0.7, 0.85) if packs and space.varies("prune") else ():
            add("sparsity", sparsity, lambda model, sparsity=sparsity: pruned(model, sparsity))  # type: ignore[misc]
        for bits in (5, 4, 3, 2) if packs and space.varies("quant") else ():
            add("bits", bits, lambda model, bits=bits: rounded(model, bits))  # type: ignore[misc]
        if space.varies("shrink"):
            with suppress(ParingError):
                options: dict[str, Any] = {"round_to": facts["round_to"], "max_ratio": _MAX_RATIO, "inputs": batches}
                planner = ChannelPlanner(copy_of(dense), example, score="obs", progress=lambda *_: None, **options)
                facts["channels"] = _channels(planner, space.goal, cost_after)
                if facts["channels"] and not facts["imitates"]:
                    share, _, damage, _ = min(facts["channels"], key=lambda point: abs(point[0] - _TRIED_SHARE))
                    counts = planner.for_macs(share) if space.goal == "latency" else planner.for_weights(share)
                    planner.cut(counts, batches)
                    facts["untrained"] = [damage, _lost(task, data, dense, planner.model)]
        if space.varies("shrink") and "shrink" not in space.fixed:
            with suppress(ParingError):
                facts["blocks"] = _blocks(dense, few[: -(-len(few) // 2)], cost_after)
    return facts | {"seconds": time.perf_counter() - began}
