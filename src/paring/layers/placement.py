"""Deciding which tensors an integer runtime holds as integers.

These tensors are the input of each quantized layer; the output of each quantized conv, after its batch norm and ReLU;
both inputs and the output of a residual add; and the average of any such tensor. A tensor has one quantizer, which all
its consumers share. A plan for a named runtime also covers SiLU, hard-swish and the gate and product of squeeze-excite,
in the way in which that runtime computes them.

The result is a plan (see `Placement`). It names a quantizer by its path in the model, and a tensor by the key of its
node. For `conv1 -> norm -> relu -> conv2`, it has these entries, among others:

    "quantizers"  the settings of the quantizer at each path, such as "conv1.activations.tensor"
    "tensors"     the ReLU's key -> that path, since that quantizer rounds the ReLU's output
    "inputs"      "conv2" -> the same path, since conv2 reads that tensor
    "fed"         lists "conv2": the graph rounds its input, so that it need not do so itself
    "restated"    like "tensors", for a tensor such as a reshape's, whose values are rounded already

A node's "kind" is what it does, as `kind_of` tells it. `GATES` are the sigmoid and the hard sigmoid. `WINDOWS` has, for
those two, SiLU and hard-swish, the interval of inputs outside which a grid needs no levels.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import permutations
from typing import Any, cast

from torch import fx, nn

from paring.graph.calls import in_mode
from paring.graph.modes import function_name
from paring.graph.traces import consumers, first_input, kind_of, module_of, sole_consumer, trace
from paring.graph.writes import follow_writes
from paring.layers.compressed import CompressedLayer
from paring.layers.folds import pairs_in_graph
from paring.layers.norm import has_tail, open_tails
from paring.layers.quantizers.gates import FUNCTIONS, GATES, WINDOWS
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import Bits, Placement, child_path, recipe_of, runtime_of
from paring.plugins.registry import TARGETS
from paring.plugins.target import Target

Tensors = set[fx.Node]
"""Some of the tensors of a traced graph, each as the node that makes it."""
_CEILINGS = {"relu": math.inf, "relu6": 6.0}  # the kinds of ReLU, and the value at which each clips from above
# The starts of the names of operators whose result holds none of their input's values, such as `new_zeros`.
_VALUELESS_OPERATORS = ("new_", "zeros_like", "ones_like", "full_like")
MOVES = ("identity", "move")  # the kinds of operator that pass values on unchanged


def empty_plan() -> Placement:
    return {"quantizers": {}, "inputs": {}, "tensors": {}, "restated": {}, "fed": []}


def _add_quantizer(plan: Placement, owner: str, slot: str, bits: int, sign: str | None) -> str:
    """Add a quantizer to `plan` and return its path, which is `slot` among the activations of the layer `owner`.

    If that path is taken, a number is appended to it.
    """
    path = stem = child_path(owner, f"activations.{slot}")
    count = 0
    while path in plan["quantizers"]:
        count += 1
        path = f"{stem}{count}"
    plan["quantizers"][path] = {"bits": bits, "sign": sign, "ceiling": None}
    return path


def plan_inputs(plan: Placement, bits: Bits) -> None:
    """Add an input quantizer to `plan` for each layer of `bits` that has none yet."""
    for name, input_bits in bits.items():
        if name not in plan["inputs"]:
            plan["inputs"][name] = _add_quantizer(plan, name, "input", input_bits, sign=None)


@dataclass
class Planner:
    """Places quantizers on the tensors of one traced graph. With a `runtime`, it imitates that runtime's operators.

    In the methods, `held` is the set of tensors that are held as integers, as `integer_tensors` finds them.
    """

    model: nn.Module
    graph: fx.Graph
    bits: Bits
    """The bits of each quantized layer's input."""
    other_bits: int
    """The bits of the tensors that adds and other operators read."""
    runtime: Target | None

    def __post_init__(self) -> None:
        # A runtime that "fuses" adds a shortcut and applies any activation inside a conv, before it rounds.
        self.fuses = self.runtime is not None and self.runtime.fuses
        self.fused_kinds = {*_CEILINGS, *WINDOWS, "smooth"} if self.fuses else set(_CEILINGS)
        """The kinds of activation that a conv or an add applies before it rounds. "smooth" is GELU and the like."""
        self.nodes = self.graph.nodes
        self.kinds = {node: kind_of(self.model, node) for node in self.nodes}
        self.norm_after = pairs_in_graph(self.model, self.graph)  # {layer: the batch norm that is its only consumer}
        self.call_counts = Counter(node.target for node in self.nodes if self.is_layer(node))

    def is_layer(self, node: fx.Node) -> bool:
        """Return whether the node calls a layer whose input is quantized."""
        return node.op == "call_module" and node.target in self.bits

    def source(self, node: fx.Node) -> fx.Node:
        """Return the tensor that `node` has its values from, looking back through reshapes and other moves."""
        earlier = first_input(node)
        return self.source(earlier) if self.kinds[node] in MOVES and earlier is not None else node

    def past_activation(self, node: fx.Node) -> fx.Node:
        """Return the activation that is fused with `node`, or else `node` itself."""
        user = self.next_step(node)
        return user if user is not None and self.kinds[user] in self.fused_kinds else node

    def next_step(self, node: fx.Node) -> fx.Node | None:
        """Return the only consumer of `node`, past any identities, or None if it has no single one."""
        user = sole_consumer(node)
        return self.next_step(user) if user is not None and self.kinds[user] == "identity" else user

    def conv_output(self, node: fx.Node) -> fx.Node:
        """Return the tensor that a conv rounds: its output after its batch norm and its fused activation."""
        if node.target in self.norm_after:
            # The conv's only consumer is its batch norm.
            (node,) = consumers(node)
        return self.past_activation(node)

    def sign(self, node: fx.Node) -> str | None:
        """Return "signed" or "unsigned" where the graph decides it, and None to leave it to calibration."""
        kind = self.kinds[node]
        earlier = first_input(node)
        module = module_of(self.model, node)
        if kind in (*MOVES, "average") and earlier is not None:
            return self.sign(earlier)
        if kind in _CEILINGS or (self.runtime and kind in GATES):
            return "unsigned"
        if node.op == "placeholder":
            return "signed"  # a small calibration sample cannot show that inputs are never negative
        if module is not None and node.target in self.norm_after.values() and has_tail(module):
            return None  # the norm ends in an activation of its own
        # What another module or an add gives is taken to be signed. Of other functions, nothing is known.
        return "signed" if module is not None or kind == "add" else None

    @cached_property
    def nonconstant(self) -> Tensors:
        """Return the tensors that depend on the input's values. The others, such as positions, are constants."""
        found = set(self.graph.find_nodes(op="placeholder"))
        for node in self.nodes:
            if node in found:
                for user in consumers(node):
                    if not function_name(user.target).startswith(_VALUELESS_OPERATORS):
                        found.add(user)
        return found

    @cached_property
    def before_layers(self) -> Tensors:
        """Return the tensors that lead to a layer with weights. After the last such layer, integers gain nothing."""
        found: Tensors = set()
        for node in reversed(self.nodes):
            if node in found or isinstance(module_of(self.model, node), CompressedLayer):
                found.update(node.all_input_nodes)
        return found

    def integer_tensors(self) -> Tensors:
        """Return the outputs of integer operators, and the inputs of residual adds."""
        held: Tensors = set()
        unary = {"average"}  # the operators of one operand that run on integers if that operand is held
        if self.runtime:  # a SiLU or the like is such an operator, unless the runtime fuses it into the conv
            unary |= WINDOWS.keys() - self.fused_kinds
        for node, kind in self.kinds.items():
            operands = node.all_input_nodes
            from_integer = any(self.source(operand) in held for operand in operands)
            reads_constant = any(operand not in self.nonconstant for operand in operands)
            # A conv's output is held, but a linear layer's is not.
            if self.is_layer(node) and not isinstance(module_of(self.model, node), nn.Linear):
                held.add(self.conv_output(node))
            # An add runs on integers only if it leads to a layer with weights, and neither operand is a constant.
            elif kind == "add" and from_integer and node in self.before_layers and not reads_constant:
                held.update([*operands, self.past_activation(node)])
            elif kind in unary and from_integer:
                held.update([operands[0], node])
            elif self.runtime and kind == "mul" and self.is_gated(operands, held):
                held.update([*operands, self.past_activation(node)])
        return (held - self.fused_summands(held)) if self.fuses else held

    def is_gated(self, operands: list[fx.Node], held: Tensors) -> bool:
        """Return whether the operands of a product are an integer tensor and a gate.

        A gate's values are from 0 to 1, so they cannot swamp the tensor.
        """
        sources = [self.source(operand) for operand in operands]
        return any(x in held and self.kinds[gate] in GATES for x, gate in permutations(sources, 2))

    def fused_summands(self, held: Tensors) -> Tensors:
        """Return the conv outputs that a fusing runtime adds to a shortcut without rounding them first.

        Each add has at most one: the output of a conv that has no activation and no other consumer.
        """
        outputs = held & {self.conv_output(node) for node in self.nodes if self.is_layer(node)}
        fused: Tensors = set()
        for node in self.nodes:
            if self.kinds[node] != "add":
                continue
            for summand in node.all_input_nodes:
                source = self.source(summand)
                # A kind of None means the conv or its norm. Any other kind is an activation.
                if source in outputs and self.kinds[source] is None and self.next_step(source) is node:
                    fused |= {summand, source}
                    break
        return fused

    def quantizer_for(self, plan: Placement, owner: str, node: fx.Node, held: Tensors) -> str:
        """Add the quantizer of the tensor `node` to `plan`, and return its path.

        `owner` is the layer under which the quantizer is registered. If `node` is an activation, the quantizer may
        compute that activation in its place.
        """
        kind = self.kinds[node] or ""
        bits = max(self.bits_wanted(node), default=self.other_bits)
        replaceable = self.is_replaceable(node)
        path = _add_quantizer(plan, owner, "tensor", bits, self.sign(node))
        spec = plan["quantizers"][path]
        if replaceable:  # a quantizer with a ceiling also does the ReLU's clipping
            spec["ceiling"] = _CEILINGS.get(kind)
        if self.runtime is None or self.fuses:
            return path
        # The rest is for a runtime in which an activation such as SiLU is an integer operator of its own. If this
        # tensor is the result of such an activation, and has at most 8 bits, the quantizer computes the activation too.
        if kind in FUNCTIONS and node.all_input_nodes[0] in held and replaceable and bits <= 8:
            spec["function"] = kind
            spec["ceiling"] = 1.0 if kind == "hardsigmoid" else None  # a hard sigmoid never exceeds 1
        # If this tensor is the input of such an activation, its grid need only cover the inputs that matter to it.
        user = self.next_step(node)
        user_kind = None if user is None else self.kinds[user]
        if user_kind in WINDOWS:
            spec["window"] = list(WINDOWS[user_kind])
        return path

    def bits_wanted(self, node: fx.Node) -> Iterator[int]:
        """Yield the bits that each consumer of the tensor wants, looking on through reshapes and other moves."""
        for user in consumers(node):
            if self.kinds[user] in MOVES and first_input(user) is node:
                yield from self.bits_wanted(user)
            else:
                yield self.bits[str(user.target)] if self.is_layer(user) else self.other_bits

    def plan(self) -> Placement:
        """Return the plan. Each quantizer belongs to the last layer that runs before it, or else to the first layer."""
        held = self.integer_tensors()
        # These tensors must be on a grid: the held ones, and the input of each quantized layer.
        wanted = held | {node.all_input_nodes[0] for node in self.nodes if self.is_layer(node)}
        plan = empty_plan()
        paths: dict[fx.Node, str] = {}  # the quantizer of each tensor that is on a grid
        owner = next(iter(self.call_counts), "")  # the first quantized layer to run
        for node in self.nodes:
            if self.is_layer(node):
                owner = str(node.target)
                tensor = node.all_input_nodes[0]
                self.feed(plan, owner, tensor, paths[tensor])
            earlier = first_input(node)
            if self.kinds[node] in MOVES and earlier in paths:  # its values are rounded already
                paths[node] = paths[earlier]
                if node in wanted:
                    plan["restated"][node.meta["key"]] = paths[node]
            elif node in wanted:
                paths[node] = plan["tensors"][node.meta["key"]] = self.quantizer_for(plan, owner, node, held)
        plan_inputs(plan, self.bits)  # for the layers that are called inside a module that is not traced into
        if self.runtime is not None:
            plan["opened"] = True  # an activation inside a norm, as timm has them, is a separate node of this graph
        return plan

    def is_replaceable(self, activation: fx.Node) -> bool:
        """Return whether a quantizer may compute this activation in its place.

        It may only if nothing else reads the activation's input, since such a reader could rely on an activation that
        works in place.
        """
        node = first_input(activation)
        if node is None or sole_consumer(node) is None:
            return False
        return self.kinds[node] not in MOVES or self.is_replaceable(node)

    def feed(self, plan: Placement, name: str, tensor: fx.Node, path: str) -> None:
        """Give the layer `name` the quantizer at `path`, which rounds its input `tensor`.

        A layer that runs more than once, or wants fewer bits, quantizes its input again by itself.
        """
        runs_once = self.call_counts[name] == 1
        if runs_once and plan["quantizers"][path]["bits"] == self.bits[name]:
            plan["inputs"][name] = path
            plan["fed"].append(name)
        elif name not in plan["inputs"]:
            sign = self.sign(tensor) if runs_once else None
            plan["inputs"][name] = _add_quantizer(plan, name, "input", self.bits[name], sign)


def _name_within(part: str, name: str) -> str | None:
    """Return `name` relative to the module `part`, or None if it lies outside."""
    return name.removeprefix(f"{part}.") if name.startswith(f"{part}.") else None


def _renamed(plan: Placement, rename: Callable[[str], str | None]) -> Placement:
    """Return `plan` with `rename` applied to each name in it. Entries for which `rename` gives None are dropped."""
    renamed: Any = {"quantizers": {rename(path): spec for path, spec in plan["quantizers"].items() if rename(path)}}
    for entry in ("inputs", "tensors", "restated"):
        renamed[entry] = {rename(key): rename(path) for key, path in plan[entry].items() if rename(key)}
    renamed["fed"] = [rename(name) for name in plan["fed"] if rename(name)]
    # A factor group describes tensors whose channels share scaling factors. It is kept or dropped as a whole.
    for group in plan.get("factor_groups", ()):
        if rename(group["quantizers"][0]):
            # Each list in a factor group holds names of layers or of quantizers.
            names = {key: list(map(rename, value)) for key, value in group.items() if isinstance(value, list)}
            renamed.setdefault("factor_groups", []).append({**group, **names})
    if plan.get("opened"):
        renamed["opened"] = True
    return cast(Placement, renamed)


def with_part(plan: Placement, name: str, part_plan: Placement) -> Placement:
    """Return `plan` joined with `part_plan`, which is the plan of the separately traced module `name`."""
    merged: Any = _renamed(part_plan, partial(child_path, name))  # puts "NAME." before each name in it
    # Each dict and each list of `plan` is joined with its counterpart, with the entries of `plan` first.
    for key, earlier in plan.items():
        if isinstance(earlier, dict):
            merged[key] = earlier | merged[key]
        elif isinstance(earlier, list):
            merged[key] = earlier + merged.get(key, [])
    merged.setdefault("parts", []).append(name)
    return cast(Placement, merged)


def traced_parts(plan: Placement) -> dict[str, Placement]:
    """Return the plan of each module whose forward is replaced by a traced graph, by the module's name.

    The names within each plan are relative to its module. The model itself has the name ''.
    """
    if "parts" not in plan:  # the model was traced whole, or not at all
        return {"": plan} if plan["tensors"] else {}
    return {name: _renamed(plan, partial(_name_within, name)) for name in plan["parts"]}


def _planners(model: nn.Module) -> Iterator[tuple[str, Placement, Planner]]:
    """Yield the name of each traced part, its plan, and a planner on its evaluation graph.

    The keys in the plan name nodes of that graph. The planner has no quantized layers and places no quantizers:
    it only answers questions about the graph.
    """
    for part, part_plan in traced_parts(placement_of(model)).items():
        module = model.get_submodule(part)
        with in_mode(module, training=False):
            # `follow_writes` makes the users of `y` read the result of an in-place call such as `y.add_(x)`.
            graph = follow_writes(module, trace(module, hooks="skip"), strict=False)
        runtime = None
        if part_plan.get("opened"):  # the plan was made for a runtime, with the activations inside norms as nodes
            runtime = TARGETS[runtime_of(model)]
            open_tails(module, graph)
        yield part, part_plan, Planner(module, graph, bits={}, other_bits=8, runtime=runtime)


def integer_operators(model: nn.Module) -> Iterator[tuple[str, list[ActivationQuantizer], ActivationQuantizer]]:
    """Yield (key, quantizers of the operands, quantizer of the result) for each add and average on integers."""
    for _, part_plan, planner in _planners(model):
        on_grid = part_plan["tensors"] | part_plan["restated"]
        for node, kind in planner.kinds.items():
            if kind == "add":
                tensors = [*node.all_input_nodes, planner.past_activation(node)]
            elif kind == "average":
                tensors = [node.all_input_nodes[0], node]
            else:
                continue
            paths = [on_grid.get(tensor.meta["key"], "") for tensor in tensors]  # "" for a tensor that stays float
            if all(paths):
                *operand_quantizers, result = map(planner.model.get_submodule, paths)
                yield node.meta["key"], operand_quantizers, result  # type: ignore[misc]


def quantizers_needed(model: nn.Module) -> dict[str, set[str]]:
    """Return, for each layer with a rounded input, the quantizers that it would need if it alone ran on integers."""
    needed = {name: {path} for name, path in placement_of(model)["inputs"].items()}
    for part, part_plan, planner in _planners(model):
        on_grid = part_plan["tensors"] | part_plan["restated"]
        for name in part_plan["inputs"]:
            planner.bits = {name: 8}  # plan as if only this layer were quantized
            keys = {node.meta["key"] for node in planner.integer_tensors()}
            needed[child_path(part, name)] |= {child_path(part, on_grid[key]) for key in keys & on_grid.keys()}
    return needed


def placement_of(model: nn.Module) -> Placement:
    """Return the model's plan, which is empty if the model is not quantized."""
    return recipe_of(model).get("quant", {}).get("plan", empty_plan())
