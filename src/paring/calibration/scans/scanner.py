"""The sensitivity scan, which damages one layer at a time, scores the model, and restores the layer.

A `Probe` is one way to damage a layer, such as pruning half of its weights or rounding them to four bits. A layer's
curve has the model's scores under each of the probes, and a `Table` holds the curves of all the layers. To "fold"
a batch norm is to merge it into the layer before it. The divergence is the distance from the undamaged outputs.
`Deployed` holds a layer's weight and bias as evaluation computes with them, followed by their scales, if any.
"""

import hashlib
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.scans.fusion import fuse_for_inference
from paring.calibration.scans.probes import Probe
from paring.calibration.scans.tables import weights_hash
from paring.calibration.scans.threads import across_threads
from paring.errors import ParingError
from paring.graph.calls import copy_of, device_of, widened
from paring.graph.inputs import Inputs, first_two_samples
from paring.graph.layouts import faster_layout
from paring.graph.spool import Spool
from paring.graph.trees import on_device, tensor_list
from paring.graph.walker import Walker
from paring.graph.weights import transposed_if_needed
from paring.layers.adoption import make_compressible, order_of_use, uncompiled
from paring.layers.compressed import CompressedLayer, Deployed, NamedLayers
from paring.layers.computed import source_of
from paring.layers.plain import folded_copy
from paring.layers.pruners import prunable_layers
from paring.layers.recipe import recipe_of
from paring.layers.scores import positive
from paring.records.metrics import ACCURACY
from paring.records.scans import FORMAT, Point, Table
from paring.records.summaries import Figures
from paring.scoring.classes import ClassScorer
from paring.scoring.scorer import Scorer, evaluate

Batches = Sequence[tuple[Any, Tensor]]
_WORST_LOSS = 100.0  # replaces a loss that is not finite, which JSON cannot hold
_VALUES_PER_BATCH = 150_000  # input values; small batches keep the activations in the processor's cache
_SMALLEST_BATCH = 4  # samples, however many values each has


def _regrouped(batches: Batches, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the same samples in batches of `size`. Samples of different shapes are never put in one batch."""
    # Each batch is (inputs, labels). Neighbouring batches are alike if their samples have the same shapes in both.
    for _, alike in groupby(batches, lambda batch: (batch[0].shape[1:], batch[1].shape[1:])):
        samples = (sample for batch in alike for sample in zip(*batch, strict=True))
        while group := list(islice(samples, size)):
            inputs, labels = zip(*group, strict=True)
            yield torch.stack(inputs), torch.stack(labels)


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()


def _make_folded_permanent(layer: CompressedLayer) -> Deployed:
    """Make the folded weight and bias the layer's own parameters, and return a copy of them."""
    weight, bias, *_ = layer.deployed()
    weight = weight.clone()
    # Drop whatever would change the weight again: the hook that computes it, the norm, the tie and the mask.
    hooks = layer._forward_pre_hooks.items()
    layer._forward_pre_hooks = OrderedDict((key, hook) for key, hook in hooks if hook is not source_of(layer))
    layer.link("norm", None)
    layer.link("tied_to", None)
    layer.mask = None
    # The holder is the module that has the parameters, which is usually the layer itself. `weight` has the outputs on
    # its first axis, and `transposed_if_needed` puts the inputs there for a layer that stores it so.
    layer.holder._parameters[layer.weight_name] = nn.Parameter(
        transposed_if_needed(layer, weight).clone(), requires_grad=False
    )
    if bias is not None:
        bias = bias.clone()
        layer.holder._parameters[layer.bias_name] = nn.Parameter(bias.clone(), requires_grad=False)
    return Deployed(weight, bias)


def _sharers_of(owner: CompressedLayer, layers: NamedLayers) -> list[str]:
    """Return the names of the layers that compute with the owner's weight: the owner, and any layer tied to it."""
    return [name for name, layer in layers.items() if layer is owner or layer.tied_to is owner]


def _starting_points(model: nn.Module, layers: NamedLayers, example: Inputs) -> dict[str, nn.Module | None]:
    """Return, for each layer in the order of use, the layer from which the model must run again if it is damaged.

    Usually that is the layer itself. If other code reads its weight, it is an earlier layer. None stands for the start
    of the model.
    """
    order, read_elsewhere = order_of_use(model, dict(layers), example)
    # A layer that this example does not use may be used anywhere by another batch.
    starts: dict[str, nn.Module | None] = {name: None for name in layers if name not in order}
    latest = None  # the last layer so far whose weight no other code reads
    for name in order:
        if name not in read_elsewhere:
            latest = layers[name]
        starts[name] = latest
    return starts


def finite_scores(scores: Figures, worst: Figures) -> Figures:
    """Return the scores that `worst` has keys for. A score that is not finite is replaced by its value in `worst`."""
    return {name: scores[name] if math.isfinite(scores[name]) else value for name, value in worst.items()}


class Scanner:
    """Evaluates a model with some of its layers damaged.

    It works on a copy, with the batch norms folded. A probe prunes the weights of least magnitude, or else those with
    the lowest `scores`, if these are given. Without a `task`, the model is scored as a classifier of samples, tokens or
    pixels. `batches` are pairs of inputs and labels, and `memory_mb` limits the activations that are held.
    """

    @torch.inference_mode(False)  # inference tensors have no version counter, so writes to them would go unnoticed
    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        *,
        exclude: Collection[str] = (),
        memory_mb: float = 2048,
        scores: Mapping[str, Tensor] | None = None,
        task: Scorer | None = None,
    ) -> None:
        if not batches:
            raise ParingError("a sensitivity scan needs validation data")
        began = time.perf_counter()
        model = uncompiled(model)
        if "quant" in recipe_of(model):  # the recipe is the model's record of how it has been compressed
            raise ParingError("scan the model before quantizing it")
        self.weights_hash = weights_hash(model)
        self.task = task or ClassScorer()

        first_inputs, labels, *_ = batches[0]
        example = first_two_samples(first_inputs)  # two samples, if the batch can be divided
        float_copy = widened(copy_of(model))  # in float32, if the model is in 16 bits
        self.names = list(prunable_layers(float_copy, exclude=exclude, example_input=example))
        self.model = folded_copy(float_copy, example)

        are_tensors = (
            isinstance(first_inputs, Tensor) and isinstance(labels, Tensor) and len(first_inputs) == len(labels)
        )
        if are_tensors:  # such data can be put into the batches and the memory format that run fastest
            layout = faster_layout(self.model, example)
            on_cpu = device_of(self.model).type == "cpu"
            size = max(_VALUES_PER_BATCH // first_inputs[0].numel(), _SMALLEST_BATCH) if on_cpu else len(first_inputs)
            batches = Spool((x.to(memory_format=layout), y) for x, y in _regrouped(batches, size))
        # A `Spool` is a sequence that moves its tensors to disk once they take too much memory.
        self.inputs = Spool(batch[0] for batch in batches)
        self.labels = Spool(batch[1] for batch in batches)
        self._keep_weights(scores or {})

        is_fused = are_tensors and fuse_for_inference(self.model, self.inputs[0])
        self.starts = _starting_points(self.model, self.layers, example)  # fusion may have changed the layers' order
        self.mapper = across_threads if is_fused else map  # only the fused forward is safe in several threads at once
        # The walker keeps each batch's activations at some layer, so that the model can run on from there. It gets half
        # the memory, since it holds the values of two places in the model while it advances.
        self.walker = Walker(self.model, self.inputs, self.layers.values(), memory_mb=memory_mb / 2)
        self.dense = Spool(on_device(output, "cpu") for output in self._outputs(plan={}))
        self.baseline = self._score(self.dense)
        self.setup_seconds = time.perf_counter() - began

    def _keep_weights(self, scores: Mapping[str, Tensor]) -> None:
        """Store two copies of each layer's weight, as `raw` and `folded`.

        A probe chooses what to prune by the magnitudes in `raw`, which is the weight without its batch norm, or else
        the layer's `scores`. It then damages `folded`, which is the weight that the layer computes with.
        """
        self.layers = make_compressible(self.model)
        self.raw = {name: layer.masked_weight().clone() for name, layer in self.layers.items()}
        self.sharers = {name: _sharers_of(self.layers[name], self.layers) for name in self.names}
        self.score_digests = [_digest(score) for score in scores.values()]
        for name, score in scores.items():
            # Positive scores rank by magnitude as they do by value. A weight that is pruned already stays at zero.
            self.raw |= dict.fromkeys(self.sharers[name], positive(score) * (self.raw[name] != 0))
        self.folded = {name: _make_folded_permanent(layer) for name, layer in self.layers.items()}

    def _assign(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        """Overwrite the named layer's weight and bias."""
        layer = self.layers[name]
        layer.write(weight)
        if layer.raw_bias is not None and bias is not None:
            layer.raw_bias.copy_(bias)

    def _outputs(self, plan: Mapping[str, Probe]) -> Generator[Any, None, None]:
        """Yield the damaged model's output for each batch, and restore the weights afterwards.

        `plan` has the probe for each layer to damage. Only the part of the model from the first such layer runs again.
        """
        damaged = {sharer: probe for name, probe in plan.items() for sharer in self.sharers[name]}
        # Move to the earliest starting point of any damaged layer, or to the model's start if nothing is damaged.
        self.walker.advance(next((start for name, start in self.starts.items() if name in damaged), None))
        try:
            for name, probe in damaged.items():
                self._assign(name, *probe.damage(self.raw[name], self.folded[name]))
            with self.walker.resumed() as run:
                yield from self.mapper(run, range(len(self.inputs)))
        finally:
            for name in damaged:
                self._assign(name, self.folded[name].weight, self.folded[name].bias)

    def _score(self, outputs: Iterable[Any]) -> Figures:
        """Return the task's metric, the loss and the divergence of these outputs, all as finite numbers."""
        metric = self.task.metric
        # The metric's sign is positive if higher is better.
        worst = {metric.name: -metric.sign * _WORST_LOSS, "loss": _WORST_LOSS, "divergence": _WORST_LOSS}
        return finite_scores(evaluate(self.task, outputs, self.labels, self.dense), worst)

    @torch.no_grad()
    def evaluate(self, plan: Mapping[str, Probe]) -> Figures:
        """Return the task's metric and loss, and the divergence from the dense outputs, with all of `plan` applied."""
        with closing(self._outputs(plan)) as outputs:  # closing restores the weights, even if scoring fails
            return self._score(outputs)

    def scan(
        self,
        probes: Sequence[Probe],
        *,
        whole_model: bool = True,
        earlier: Table | None = None,
        on_layer: Callable[[Table, int, int], None] | None = None,
    ) -> Table:
        """Return a table with one curve for each layer. `whole_model` adds a curve with all layers damaged at once.

        After each layer, `on_layer` gets the table so far, the number of layers done and their total. To resume a scan,
        pass that table as `earlier`.
        """
        # The probes differ only in their level, so the first stands for all.
        names = [name for name in self.names if probes[0].fits(self.raw[name])]
        if not names:
            raise ParingError(f"no layer has the m={probes[0].m} input channels that an N:M scan needs")
        table = self._empty_table(probes, names)
        if earlier is not None and earlier.get("hash") == table["hash"]:
            table = earlier
        for done, name in enumerate(names, 1):
            if name not in table["layers"]:
                table["layers"][name] = self._curve(table, [name], probes)
            if on_layer is not None:
                on_layer(table, done, len(names))
        if whole_model and "whole_model" not in table:
            table["whole_model"] = self._curve(table, names, probes)
        table["complete"] = True
        return table

    def _empty_table(self, probes: Sequence[Probe], names: list[str]) -> Table:
        """Return a table without curves. Its hash covers the weights, the probes, the layers, the data and scores."""
        labels: list[object] = []  # a label for each sample is listed as it is, and larger labels by their digest
        for target in self.labels:
            for part in tensor_list(target):
                labels += part.tolist() if part.dim() == 1 else [_digest(part)]
        checksum = float(sum(x.cpu().double().sum() for batch in self.inputs for x in tensor_list(batch)))
        settings = repr((self.weights_hash, list(probes), names, [labels, checksum], *self.score_digests))
        metric = self.task.metric
        table: Table = {
            "format": FORMAT,
            "kind": probes[0].kind,
            "hash": hashlib.sha256(settings.encode()).hexdigest()[:16],
            "weights_hash": self.weights_hash,
            "complete": False,
            "baseline": self.baseline[metric.name],
            "baseline_loss": self.baseline["loss"],
            "samples": sum(map(len, self.labels)),
            "seconds": self.setup_seconds,
            "sizes": {name: self.raw[name].numel() for name in names},
            "layers": {},
        }
        if metric != ACCURACY:  # a table that names no metric is one of the accuracy
            table["metric"] = metric.stored()
            table["hash"] += f"-{metric.name}"
        return table

    def _curve(self, table: Table, names: Sequence[str], probes: Sequence[Probe]) -> list[Point]:
        """Return a point for each probe, with all the layers in `names` damaged. Add the time taken to `table`."""
        began = time.perf_counter()
        curve = [{**probe.point, **self.evaluate(dict.fromkeys(names, probe))} for probe in probes]
        table["seconds"] += time.perf_counter() - began
        return curve
