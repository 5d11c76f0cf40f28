"""Finding the tensors of a conv network that can be divided by a factor for each channel before they are rounded.

One range must serve all the channels of a tensor, so its small channels get few levels. Dividing each channel by a
factor evens them out (Nagel et al., 2019). That costs nothing where the layer before can divide its output channels,
and the layers after can multiply their input channels back. In between, the factors pass unchanged through ReLUs,
poolings, residual adds and the product with a gate, so all the tensors that those connect form one group.

Two things cost a multiplication: the gate of a SiLU or hard-swish, which needs the true values, and a tensor that
comes from a float operator or goes to one.

For example, in `conv1 -> relu -> conv2` the outputs of conv1 and of the ReLU form a group. conv1 is its "writer", and
divides its weights by the factors. conv2 is its "reader", and multiplies its weights by them. Both are said to absorb
the factors.

`plan` says where activations are quantized. Its "tensors" map a node's key to the path of the quantizer that rounds the
node's result, and its "quantizers" map that path to the quantizer's settings. A setting "function" names an activation
that the quantizer computes itself. A node's "kind" is a word such as "relu" or "add", and the kinds in `MOVES` pass
values on unchanged.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvNd

from paring.graph.calls import arguments, evaluating, same_output
from paring.graph.hooks import has_hooks
from paring.graph.inputs import Inputs
from paring.graph.traces import consumers, first_input, kind_of, module_of, operator_name
from paring.layers.compressed import CompressedLayer, refittable_layers
from paring.layers.norm import FoldedBatchNorm, has_tail
from paring.layers.placement import MOVES
from paring.layers.quantizers.gates import GATES, along_channels
from paring.layers.recipe import FactorGroup, Placement

_Members = dict[fx.Node, list[fx.Node]]
"""Maps each tensor of a group that would share factors to the operands that it gets those factors from."""
_SELF_GATED = ("silu", "hardswish")  # each is x * gate(x)


def _name_of(model: nn.Module, node: fx.Node) -> str:
    """Return the node's operator without underscores, which gives a module and its function the same name."""
    return operator_name(model, node).lower().replace("_", "")


class _Finder(fx.Interpreter):
    """Finds the groups in a graph.

    It must first run the graph once, to learn each tensor's shape and which operators let a factor for each channel
    through. The operator's kind alone does not tell that: a mean may be over the channels, and a reshape may move them.
    """

    def __init__(
        self, model: nn.Module, graph: fx.Graph, plan: Placement, absorbing: Collection[CompressedLayer]
    ) -> None:
        super().__init__(model, graph=graph)
        self.plan = plan
        call_counts = Counter(module_of(model, node) for node in graph.nodes)
        self.absorbing = {
            layer for layer in refittable_layers(model).values() if layer in absorbing and call_counts[layer] == 1
        }
        """The layers whose weights may take factors. Each runs once, and shares its weight with no other."""
        self.shapes: dict[fx.Node, torch.Size] = {}
        """The shape of each float tensor that has channels, in the graph's order."""
        self.commuting: set[fx.Node] = set()
        """The operators that let a factor for each channel through."""

    def run_node(self, node: fx.Node) -> Any:
        """Run the node, and record its shape and whether factors pass through it."""
        kind = kind_of(self.module, node)
        may_commute = kind in (*MOVES, "average", "relu") or _name_of(self.module, node) == "leakyrelu"
        if may_commute and first_input(node) in self.shapes and self._commutes(node):
            self.commuting.add(node)
        result = super().run_node(node)
        if isinstance(result, Tensor) and result.is_floating_point() and result.dim() > 1:
            self.shapes[node] = result.shape
        return result

    def _commutes(self, node: fx.Node) -> bool:
        """Return whether scaling each channel before the node gives the same as after it, on random values."""
        # The interpreter takes a node's operands from `env`, so the trial values are put there for a while.
        source = node.all_input_nodes[0]
        original = self.env[source]
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(original.shape, generator=generator).to(original)
        factors = torch.linspace(0.5, 2, x.shape[1]).to(x)
        results = []
        for operand in (x * along_channels(factors, x), x):
            self.env[source] = operand
            results.append(super().run_node(node))
        self.env[source] = original
        scaled, plain = results
        if not isinstance(plain, Tensor) or plain.shape[1:2] != x.shape[1:2]:  # the channels are not kept
            return False
        return same_output(scaled, plain * along_channels(factors, plain))

    def quantizer_of(self, node: fx.Node) -> str | None:
        """Return the path of the quantizer that rounds the node's result, if there is one."""
        return self.plan["tensors"].get(node.meta["key"])

    def can_absorb(self, node: fx.Node) -> bool:
        """Return whether the node is a layer whose weight can take factors for its input or its output channels."""
        layer = module_of(self.module, node)
        if layer not in self.absorbing or node not in self.shapes:
            return False
        # The channels must be on axis 1. So a conv's output needs its batch axis, and a linear layer's must be 2-D.
        if isinstance(layer, _ConvNd):
            return not layer.transposed and len(self.shapes[node]) == len(layer.kernel_size) + 2
        return len(self.shapes[node]) == 2

    def can_undo_factors(self, node: fx.Node) -> bool:
        """Return whether the node is a layer that can undo its input's factors.

        A layer that rounds its input a second time cannot. So the graph must round its input for it, which the plan
        calls "fed", or its input must not be rounded at all.
        """
        return self.can_absorb(node) and (node.target in self.plan["fed"] or node.target not in self.plan["inputs"])

    def is_gate(self, node: fx.Node) -> bool:
        """Return whether the node holds the values of a sigmoid or a hard sigmoid, perhaps reshaped."""
        while kind_of(self.module, node) in MOVES:
            node = node.all_input_nodes[0]
        return kind_of(self.module, node) in GATES

    def operands_passed(self, node: fx.Node) -> list[fx.Node]:
        """Return the operands whose factors pass through the node to its result, or [] if factors cannot pass."""
        kind = kind_of(self.module, node)
        module = module_of(self.module, node)
        operands = node.all_input_nodes
        path = self.quantizer_of(node)
        spec: Any = {} if path is None else self.plan["quantizers"][path]  # the settings of the result's quantizer
        if node in self.commuting:
            return operands[:1]
        # A norm that is folded into its layer passes its input on, unless it still normalises by itself (`alone`), or
        # ends in an activation (a tail).
        if isinstance(module, FoldedBatchNorm) and not module.alone and not has_tail(module):
            return operands
        # Here the quantizer does the ReLU6's clipping. Factors are at most 1, so no level stands for more than 6.
        if kind == "relu6" and spec.get("ceiling"):
            return operands
        if spec.get("function") in _SELF_GATED:  # the quantizer computes x * gate(x), with the gate on the true values
            return operands
        if kind == "mul" and len(operands) == 2:  # factors pass only through the product of a tensor and a gate
            operands = [operand for operand in operands if not self.is_gate(operand)]
            if len(operands) != 1:
                return []
        if kind in ("add", "mul"):
            shape = self.shapes[node]
            shapes = [self.shapes.get(operand, torch.Size()) for operand in operands]
            # The factors pass through if every operand has the result's channels, so that none is broadcast along them.
            if all(len(operand_shape) == len(shape) and operand_shape[1] == shape[1] for operand_shape in shapes):
                return operands
        return []

    def connected(self) -> list[_Members]:
        """Return each set of tensors that would share factors.

        A set begins at a tensor that gets factors from no operand: a layer's output, or a float tensor that is rounded.
        """
        group_of: dict[fx.Node, _Members] = {}
        for node in self.shapes:
            operands = self.operands_passed(node)
            path = self.quantizer_of(node)
            if operands and all(operand in group_of for operand in operands):
                # Merge the operands' groups into one, add this node, and point all the members to the merged group.
                group = group_of[operands[0]]
                for operand in operands:
                    group.update(group_of[operand])
                group[node] = operands
                group_of.update(dict.fromkeys(group, group))
            # Otherwise a new group begins at a layer that can absorb factors, or at a quantizer that only rounds.
            elif self.can_absorb(node) or (path is not None and "function" not in self.plan["quantizers"][path]):
                group_of[node] = {node: []}
        # Many tensors point to the same group, which is returned once.
        return list({id(group): group for group in group_of.values()}.values())

    def computes_in_float(self, node: fx.Node) -> bool:
        """Return whether the node has no integer form, so that a multiplication before it breaks no fusion."""
        if kind_of(self.module, node) in MOVES:
            return bool(consumers(node)) and all(map(self.computes_in_float, consumers(node)))
        name = _name_of(self.module, node)
        return "layernorm" in name or "groupnorm" in name or name in ("gelu", "mish", "elu")

    def entry_for(self, members: _Members) -> FactorGroup | None:
        """Return the group's entry in the plan, or None if factors gain nothing or a reader cannot undo them.

        Where no layer can absorb the factors, a quantizer applies them: a "dividing" one divides its input by them, and
        a "restoring" one multiplies its result by them.
        """
        tensors = [node for node in self.shapes if node in members]
        quantizers = [path for path in map(self.quantizer_of, tensors) if path]
        channels = self.shapes[tensors[0]][1]
        if not quantizers or channels < 2:
            return None
        group = FactorGroup(channels=channels, quantizers=quantizers, writers=[], readers=[], dividing=[], restoring=[])
        for node in tensors:
            if members[node]:  # it gets its factors from its operands
                continue
            if self.can_absorb(node):
                group["writers"].append(str(node.target))
            else:  # a float tensor, which its quantizer divides
                group["dividing"].append(self.plan["tensors"][node.meta["key"]])
        # These nodes read a tensor of the group, and do not pass its factors on.
        users = [user for node in tensors for user in consumers(node) if node not in members.get(user, ())]
        if all(map(self.can_undo_factors, users)):
            group["readers"] = [str(user.target) for user in users]
            return group
        # Otherwise the quantizer can undo the factors, if it is the only one, comes last, and feeds float operators.
        rounded_last = len(quantizers) == 1 and not group["dividing"] and self.quantizer_of(tensors[-1]) is not None
        if rounded_last and users == consumers(tensors[-1]) and all(map(self.computes_in_float, users)):
            group["restoring"] = list(quantizers)
            return group
        return None


def factor_groups(
    model: nn.Module, graph: fx.Graph, plan: Placement, absorbing: Collection[CompressedLayer], example: Inputs
) -> list[FactorGroup]:
    """Return the groups of `graph`, whose quantizers `plan` places. Only the `absorbing` layers take factors.

    A model with hooks has none, since in the exported graph a hook would see the divided values.
    """
    if not absorbing or any(has_hooks(module) for module in model.modules() if module is not model):
        return []
    finder = _Finder(model, graph, plan, absorbing)
    with evaluating(model):  # `arguments` gives one value for each of the graph's inputs
        finder.run(*arguments(model, example), enable_io_processing=False)
    return [entry for entry in map(finder.entry_for, finder.connected()) if entry is not None]
