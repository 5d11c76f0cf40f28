"""The sensitivity scan: damage one layer, evaluate, restore."""

import copy
import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from paring.analysis.probes import Probe
from paring.analysis.tables import FORMAT, Table, weights_hash
from paring.errors import ParingError
from paring.layers.adoption import adopt, uncompiled
from paring.layers.compressed import CompressedLayer, Deployed
from paring.layers.fusing import fuse_for_inference
from paring.layers.plain import folded_copy
from paring.layers.pruning import prunable_layers
from paring.layers.recipe import recipe_of
from paring.layers.running import call, faster_layout
from paring.layers.stepping import Cursor, Mapper, steppable_graph
from paring.layers.threads import across_threads

Batches = Sequence[tuple[Tensor, Tensor]]
_VALUES_PER_BATCH = 150_000  # input values; small batches keep the activations in the processor's cache


class Scanner:
    """Evaluates a classifier with some layers damaged. It works on a copy, with batch norms folded."""

    @torch.inference_mode(False)  # whose tensors do not count their writes
    @torch.no_grad()
    def __init__(
        self, model: nn.Module, batches: Batches, *, exclude: Collection[str] = (), memory_mb: float = 2048
    ) -> None:
        if not batches:
            raise ParingError("a sensitivity scan needs validation data")
        began, model = time.perf_counter(), uncompiled(model)
        if "quant" in recipe_of(model):
            raise ParingError("scan the model before quantizing it")
        self.weights_hash = weights_hash(model)
        images, self.labels = (torch.cat([batch[i] for batch in batches]) for i in (0, 1))
        source = copy.deepcopy(model)
        self.names = list(prunable_layers(source, exclude=exclude, example_input=images[:2]))
        self.model = folded_copy(source, images[:2])
        layout = faster_layout(self.model, images[:2])
        on_cpu = not next(self.model.parameters()).is_cuda
        size = max(_VALUES_PER_BATCH // images[0].numel(), 4) if on_cpu else len(batches[0][0])
        self.inputs = [part.contiguous(memory_format=layout) for part in images.split(size)]
        self.layers = adopt(self.model)
        self.raw = {name: layer.masked_weight().clone() for name, layer in self.layers.items()}
        self.users = {
            name: [n for n, other in self.layers.items() if self.layers[name] in (other, other.twin)]
            for name in self.names
        }
        self.folded = {name: self._bake(layer) for name, layer in self.layers.items()}
        self.memory_mb = memory_mb
        self.graph = plain = steppable_graph(self.model, self.inputs[0])
        if plain is not None:
            self.graph = fuse_for_inference(self.model, plain, self.inputs[0])
        self.mapper: Mapper = map if self.graph is plain else across_threads
        self.cursor: Cursor | None = None
        self.dense = self._logits(None).log_softmax(1)
        self.baseline = self._score(self.dense)
        self.setup_seconds = time.perf_counter() - began

    @staticmethod
    def _bake(layer: CompressedLayer) -> Deployed:
        """Make the folded weight and bias the layer's own."""
        weight, bias = (None if t is None else t.detach().clone() for t in layer.deployed()[:2])
        assert weight is not None
        layer.link("norm", None)
        layer.link("twin", None)
        layer.mask = None
        for name, tensor in ((layer.weight_name, weight), (layer.bias_name, bias)):
            layer._parameters[name] = None if tensor is None else nn.Parameter(tensor.clone(), requires_grad=False)
        return Deployed(weight, bias)

    def _assign(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        layer = self.layers[name]
        layer.raw_weight.copy_(weight)
        if layer.raw_bias is not None and bias is not None:
            layer.raw_bias.copy_(bias)

    @contextmanager
    def _damaged(self, plan: Mapping[str, Probe]) -> Iterator[None]:
        touched = {user: probe for name, probe in plan.items() for user in self.users[name]}
        try:
            for name, probe in touched.items():
                self._assign(name, *probe.damage(self.raw[name], self.folded[name]))
            yield
        finally:
            for name in touched:
                self._assign(name, *self.folded[name][:2])

    def _first_use(self, graph: fx.Graph, names: Iterable[str]) -> int:
        paths = [f"{user}." for name in names for user in self.users[name]]
        for position, node in enumerate(graph.nodes):
            target = f"{node.target}." if node.op in ("call_module", "get_attr") else "?"
            if any(path.startswith(target) or target.startswith(path) for path in paths):
                return position
        return 0

    def _logits(self, plan: Mapping[str, Probe] | None) -> Tensor:
        if self.graph is None:
            with self._damaged(plan or {}):
                return torch.cat([call(self.model, batch) for batch in self.inputs]).float().cpu()
        start = self._first_use(self.graph, plan or {})
        cursor, self.cursor = self.cursor, None  # one that is interrupted half-way is of no use
        if cursor is None or start < cursor.position:
            cursor = Cursor(self.model, self.graph, self.inputs, self.memory_mb, self.mapper)
        cursor.advance(start)
        self.cursor = cursor
        with self._damaged(plan or {}):
            return torch.cat([values[cursor.nodes[-1]] for values in cursor.values(len(cursor.nodes))]).float().cpu()

    def _score(self, logits: Tensor) -> dict[str, float]:
        log_probabilities = logits.log_softmax(1).nan_to_num(-100.0, neginf=-100.0)
        divergence = F.kl_div(log_probabilities, self.dense, log_target=True, reduction="batchmean")
        return {
            "accuracy": int((logits.argmax(1) == self.labels.cpu()).sum()) / len(logits),
            "loss": float(F.nll_loss(log_probabilities, self.labels.cpu())),
            "divergence": max(float(divergence), 0.0),
        }

    @torch.no_grad()
    def evaluate(self, plan: Mapping[str, Probe]) -> dict[str, float]:
        """Accuracy, cross-entropy and KL divergence from the dense outputs, with all of `plan` applied."""
        return self._score(self._logits(plan))

    def scan(
        self,
        probes: Sequence[Probe],
        *,
        whole_model: bool = True,
        earlier: Table | None = None,
        on_layer: Callable[[Table, int, int], None] | None = None,
    ) -> Table:
        """One curve for each layer. `on_layer` gets the table so far, which a later call takes as `earlier`."""
        names = [name for name in self.names if probes[0].fits(self.raw[name])]
        if not names:
            raise ParingError(f"no layer has the m={probes[0].m} input channels that an N:M scan needs")
        sample = [self.labels.tolist(), float(sum(batch.double().sum() for batch in self.inputs))]
        settings = repr((self.weights_hash, list(probes), names, sample))
        table: Table = {
            "format": FORMAT,
            "kind": probes[0].kind,
            "hash": hashlib.sha256(settings.encode()).hexdigest()[:16],
            "weights_hash": self.weights_hash,
            "complete": False,
            "baseline": self.baseline["accuracy"],
            "baseline_loss": self.baseline["loss"],
            "samples": len(self.labels),
            "seconds": self.setup_seconds,
            "sizes": {name: self.raw[name].numel() for name in names},
            "layers": {},
        }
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

    def _curve(self, table: Table, names: Sequence[str], probes: Sequence[Probe]) -> list[dict[str, Any]]:
        began = time.perf_counter()
        curve = [{**probe.point, **self.evaluate(dict.fromkeys(names, probe))} for probe in probes]
        table["seconds"] += time.perf_counter() - began
        return curve
