"""Deciding which tensors an integer runtime holds as integers.

Those are: the input of each quantized layer; the output of each quantized conv, after its batch norm and
ReLU; both inputs and the output of a residual add; and the average of such a tensor. A tensor has one
quantizer, which all its consumers share. A plan for a named runtime also covers SiLU, hard-swish and the gate and
product of squeeze-excite, in the way in which that runtime computes them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from itertools import permutations
from typing import Any, cast

from torch import fx, nn

from paring.graph.calls import in_mode
from paring.graph.traces import consumers, first_input, kind_of, module_of, sole_consumer, trace
from paring.graph.writes import follow_writes
from paring.layers.compressed import CompressedLayer
from paring.layers.folds import pairs_in_graph
from paring.layers.norm import has_tail, open_tails
from paring.layers.quantizers.gates import FUNCTIONS, WINDOWS
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import FactorGroup, Placement, QuantizerEntry, recipe_of, runtime_of
from paring.plugins.registry import TARGETS
from paring.plugins.target import Target

_CEILINGS = {"relu": math.inf, "relu6": 6.0}
_BLANKS = ("new_", "zeros_like", "ones_like", "full_like")
_GATES = ("sigmoid", "hardsigmoid")


@dataclass
class Plan:
    """A `Placement` in the making."""

    quantizers: dict[str, QuantizerEntry] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    restated: dict[str, str] = field(default_factory=dict)
    fed: list[str] = field(default_factory=list)

    def stored(self) -> Placement:
        return cast(Placement, asdict(self))

    def add(self, owner: str, slot: str, bits: int, sign: str | None, ceiling: float | None = None) -> str:
        path = stem = f"{owner}.activations.{slot}".lstrip(".")
        count = 0
        while path in self.quantizers:
            count += 1
            path = f"{stem}{count}"
        self.quantizers[path] = {"bits": bits, "sign": sign, "ceiling": ceiling}
        return path


def plan_inputs(bits: Mapping[str, int]) -> Plan:
    """One quantizer on each layer's input, and no others."""
    plan = Plan()
    plan.inputs = {name: plan.add(name, "input", width, None) for name, width in bits.items()}
    return plan


class _Planner:
    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph,
        bits: Mapping[str, int],
        other_bits: int,
        runtime: Target | None = None,
    ) -> None:
        self.model, self.bits, self.other_bits, self.runtime = model, bits, other_bits, runtime
        self.last_steps = {*_CEILINGS, *([*WINDOWS, "smooth"] if runtime and runtime.fuses else [])}
        """The activations that a conv or an add applies before it rounds."""
        self.nodes = list(graph.nodes)
        self.kinds = {node: kind_of(model, node) for node in self.nodes}
        self.pairs = pairs_in_graph(model, graph)
        self.calls = Counter(str(node.target) for node in self.nodes if self.is_layer(node))

    def is_layer(self, node: fx.Node) -> bool:
        return node.op == "call_module" and node.target in self.bits

    def source(self, node: fx.Node) -> fx.Node:
        """The tensor whose values `node` only moves."""
        while self.kinds[node] in ("identity", "move") and (earlier := first_input(node)) is not None:
            node = earlier
        return node

    def past_relu(self, node: fx.Node) -> fx.Node:
        """The activation that is fused with `node`, or `node` itself."""
        user = self.next_step(node)
        return user if user is not None and self.kinds[user] in self.last_steps else node

    def next_step(self, node: fx.Node) -> fx.Node | None:
        user = sole_consumer(node)
        while user is not None and self.kinds[user] == "identity":
            user = sole_consumer(user)
        return user

    def conv_output(self, node: fx.Node) -> fx.Node:
        if node.target in self.pairs:
            (node,) = consumers(node)
        return self.past_relu(node)

    def sign(self, node: fx.Node) -> str | None:
        kind, earlier, module = self.kinds[node], first_input(node), module_of(self.model, node)
        if kind in ("identity", "move", "average") and earlier is not None:
            return self.sign(earlier)
        if kind in _CEILINGS or (self.runtime and kind in _GATES):
            return "unsigned"
        if node.op == "placeholder":
            return "signed"  # a small calibration sample cannot show that inputs are never negative
        if module is not None and node.target in self.pairs.values() and has_tail(module):
            return None
        return "signed" if module is not None or kind == "add" else None

    @cached_property
    def varying(self) -> set[fx.Node]:
        """The tensors that depend on the input's values. The others, such as a grid of positions, are constants."""
        found: set[fx.Node] = set()
        for node in self.nodes:
            if node.op == "placeholder" or any(
                node in consumers(operand) for operand in found.intersection(node.all_input_nodes)
            ):
                found |= set() if str(getattr(node.target, "__name__", node.target)).startswith(_BLANKS) else {node}
        return found

    @cached_property
    def feeding(self) -> set[fx.Node]:
        """The tensors that reach a layer with weights. Arithmetic after the last one gains nothing from integers."""
        found: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if node in found or isinstance(module_of(self.model, node), CompressedLayer):
                found.update(node.all_input_nodes)
        return found

    def integer_tensors(self) -> set[fx.Node]:
        """The outputs of integer operators, and the inputs of residual adds."""
        held: set[fx.Node] = set()
        varying, feeding = self.varying, self.feeding
        unary = {"average", *(WINDOWS.keys() - self.last_steps if self.runtime else ())}
        for node in self.nodes:
            operands = node.all_input_nodes
            from_integer = any(self.source(operand) in held for operand in operands)
            if self.is_layer(node) and not isinstance(module_of(self.model, node), nn.Linear):
                held.add(self.conv_output(node))
            elif self.kinds[node] == "add" and from_integer and node in feeding and varying.issuperset(operands):
                held.update([*operands, self.past_relu(node)])
            elif self.kinds[node] in unary and from_integer:
                held.update([operands[0], node])
            elif self.runtime and self.kinds[node] == "mul" and self.is_gated(operands, held):
                held.update([*operands, self.past_relu(node)])
        return held - self.fused_summands(held) if self.runtime and self.runtime.fuses else held

    def is_gated(self, operands: list[fx.Node], held: set[fx.Node]) -> bool:
        """An integer tensor times a value from 0 to 1, which cannot swamp it."""
        sources = [self.source(operand) for operand in operands]
        return any(x in held and self.kinds[gate] in _GATES for x, gate in permutations(sources, 2))

    def fused_summands(self, held: set[fx.Node]) -> set[fx.Node]:
        """For each add, the output of one conv that goes nowhere else."""
        outputs = {self.conv_output(node) for node in self.nodes if self.is_layer(node)}
        fused: set[fx.Node] = set()
        for node in (node for node in self.nodes if self.kinds[node] == "add"):
            for side in node.all_input_nodes:
                source = self.source(side)
                if source in outputs & held and self.kinds[source] is None and self.next_step(source) is node:
                    fused |= {side, source}
                    break
        return fused

    def quantizer_for(self, plan: Plan, owner: str, node: fx.Node, bits: int, held: set[fx.Node]) -> str:
        kind, user = self.kinds[node] or "", self.next_step(node)
        path = plan.add(owner, "tensor", bits, self.sign(node), self.fused(node, _CEILINGS.get(kind)))
        if self.runtime is None or self.runtime.fuses:
            return path
        if kind in FUNCTIONS and node.all_input_nodes[0] in held and self.fused(node, math.inf) and bits <= 8:
            plan.quantizers[path]["function"] = kind
            plan.quantizers[path]["ceiling"] = 1.0 if kind == "hardsigmoid" else None
        if user is not None and (following := self.kinds[user]) in WINDOWS:
            plan.quantizers[path]["window"] = list(WINDOWS[following])
        return path

    def plan(self) -> Plan:
        held = self.integer_tensors()
        wanted = held | {node.all_input_nodes[0] for node in self.nodes if self.is_layer(node)}
        origin: dict[fx.Node, fx.Node] = {}
        for node in self.nodes:
            earlier = first_input(node)
            if self.kinds[node] in ("identity", "move") and earlier in origin:
                origin[node] = origin[earlier]
            elif node in wanted:
                origin[node] = node

        widths: dict[fx.Node, int] = {}
        for node, root in origin.items():
            for user in consumers(node):
                if user not in origin or origin[user] is not root:
                    width = self.bits[str(user.target)] if self.is_layer(user) else self.other_bits
                    widths[root] = max(widths.get(root, 0), width)

        plan = Plan()
        paths: dict[fx.Node, str] = {}
        owner = next(iter(self.calls))
        for node in self.nodes:
            if self.is_layer(node):
                owner = str(node.target)
                self.feed(plan, owner, node.all_input_nodes[0], paths[origin[node.all_input_nodes[0]]])
            if node in origin and origin[node] == node:
                paths[node] = self.quantizer_for(plan, owner, node, widths.get(node, self.other_bits), held)
                plan.tensors[node.meta["key"]] = paths[node]
            elif node in wanted:
                plan.restated[node.meta["key"]] = paths[origin[node]]
        for name, bits in self.bits.items():
            if name not in plan.inputs:  # called inside a module that is not traced into
                plan.inputs[name] = plan.add(name, "input", bits, None)
        return plan

    def fused(self, relu: fx.Node, ceiling: float | None) -> float | None:
        """A ReLU can be left to its quantizer unless something else relies on it working in place."""
        node = first_input(relu)
        while node is not None and sole_consumer(node) is not None:
            if self.kinds[node] not in ("identity", "move"):
                return ceiling
            node = first_input(node)
        return None

    def feed(self, plan: Plan, name: str, tensor: fx.Node, path: str) -> None:
        """A layer that runs more than once, or wants fewer bits, quantizes its input again by itself."""
        if self.calls[name] == 1 and plan.quantizers[path]["bits"] == self.bits[name]:
            plan.inputs[name] = path
            plan.fed.append(name)
        elif name not in plan.inputs:
            sign = self.sign(tensor) if self.calls[name] == 1 else None
            plan.inputs[name] = plan.add(name, "input", self.bits[name], sign)


def plan_tensors(
    model: nn.Module, graph: fx.Graph, bits: Mapping[str, int], other_bits: int, runtime: Target | None = None
) -> Plan:
    """`bits` is the input width of each quantized layer; `other_bits` serves adds and other operators."""
    planner = _Planner(model, graph, bits, other_bits, runtime)
    return planner.plan() if planner.calls else plan_inputs(bits)


def _renamed_group(group: FactorGroup, rename: Callable[[str], str | None]) -> FactorGroup:
    renamed = {
        key: [rename(name) for name in value] if isinstance(value, list) else value for key, value in group.items()
    }
    return cast(FactorGroup, renamed)


def _renamed(plan: Placement, rename: Callable[[str], str | None]) -> Placement:
    """Return the entries of `plan` that `rename` has a name for."""
    paths = {
        part: {new: str(rename(path)) for key, path in plan[part].items() if (new := rename(key)) is not None}
        for part in ("inputs", "tensors", "restated")
    }
    specs = {new: spec for path, spec in plan["quantizers"].items() if (new := rename(path))}
    renamed = Plan(specs, fed=list(filter(None, map(rename, plan["fed"]))), **paths).stored()
    groups = [
        _renamed_group(group, rename) for group in plan.get("factor_groups", ()) if rename(group["quantizers"][0])
    ]
    if groups:
        renamed["factor_groups"] = groups
    return {**renamed, "opened": True} if plan.get("opened") else renamed


def with_part(plan: Placement, name: str, own: Placement) -> Placement:
    """Return `plan` with that of the module `name`, which is traced by itself."""
    added: Any = _renamed(own, lambda key: f"{name}.{key}")
    merged: Any = {**added, **plan, "parts": [*plan.get("parts", ()), name], "fed": plan["fed"] + added["fed"]}
    if "factor_groups" in added:
        merged["factor_groups"] = [*plan.get("factor_groups", ()), *added["factor_groups"]]
    return cast(Placement, merged | {key: merged[key] | added[key] for key in added if isinstance(added[key], dict)})


def traced_parts(plan: Placement) -> dict[str, Placement]:
    """Return the modules whose forward is a traced graph, each with its plan in its own names. The model is ''."""
    if "parts" not in plan:
        return {"": plan} if plan["tensors"] else {}
    return {name: _renamed(plan, partial(name_within, name)) for name in plan["parts"]}


def name_within(part: str, name: str) -> str | None:
    return name[len(part) + 1 :] if name.startswith(f"{part}.") else None


def integer_operators(
    model: nn.Module, plan: Placement
) -> Iterator[tuple[str, list[ActivationQuantizer], ActivationQuantizer]]:
    """Each add and average that `plan` holds in integers: its key, its operands' quantizers and its result's."""
    runtime = TARGETS[runtime_of(model)] if plan.get("opened") else None
    for name, own in traced_parts(plan).items():
        yield from _integer_operators(model.get_submodule(name), own, runtime)


def _graph_of(model: nn.Module, plan: Placement) -> fx.Graph:
    """Return the evaluation graph whose nodes `plan` names."""
    with in_mode(model, training=False):
        graph = follow_writes(model, trace(model, hooks="skip"), strict=False)
        return open_tails(model, graph) if plan.get("opened") else graph


def _integer_operators(
    model: nn.Module, plan: Placement, runtime: Target | None
) -> Iterator[tuple[str, list[ActivationQuantizer], ActivationQuantizer]]:
    planner = _Planner(model, _graph_of(model, plan), {}, 8, runtime)
    on_grid: dict[str, Any] = {
        key: model.get_submodule(path) for key, path in (plan["tensors"] | plan["restated"]).items()
    }
    for node in (node for node in planner.nodes if planner.kinds[node] in ("add", "average")):
        added = planner.kinds[node] == "add"
        tensors = [*node.all_input_nodes, planner.past_relu(node)] if added else [node.all_input_nodes[0], node]
        if all(tensor.meta["key"] in on_grid for tensor in tensors):
            *sides, result = (on_grid[tensor.meta["key"]] for tensor in tensors)
            yield node.meta["key"], sides, result


def quantizers_needed(model: nn.Module) -> dict[str, set[str]]:
    """Return, for each layer with a rounded input, the quantizers that it would need if it alone ran on integers."""
    plan = placement_of(model)
    runtime = TARGETS[runtime_of(model)] if plan.get("opened") else None
    needed = {name: {path} for name, path in plan["inputs"].items()}
    for part, own in traced_parts(plan).items():
        module, on_grid = model.get_submodule(part), own["tensors"] | own["restated"]
        planner = _Planner(module, _graph_of(module, own), {}, 8, runtime)
        for name in own["inputs"]:
            planner.bits = {name: 8}
            keys = {node.meta["key"] for node in planner.integer_tensors()}
            needed[f"{part}.{name}".lstrip(".")] |= {
                f"{part}.{on_grid[key]}".lstrip(".") for key in keys & on_grid.keys()
            }
    return needed


def placement_of(model: nn.Module) -> Placement:
    """An empty one for a model that is not quantized."""
    recipe = recipe_of(model)
    return recipe["quant"]["plan"] if "quant" in recipe else Plan().stored()
