"""Following channels through Torch-Pruning's dependency graph, in bounded time whatever the operators are."""

import copy
import warnings
from typing import Any

import torch
from torch import nn

from paring.graph.calls import call
from paring.graph.inputs import Inputs
from paring.trees import tensors_in

Reach = dict[tuple[Any, bool], dict[int, int]]
"""{(module or operator, whether its outputs are meant): {its channel: the root's channel}}"""
_VISITS_PER_NODE = 50


class UnfollowableError(Exception):
    """Torch-Pruning's index maps fail in many ways on reshapes that it does not know."""


class Dependencies:
    def __init__(self, model: nn.Module, example_input: Inputs, widest: int) -> None:
        import torch_pruning

        self.graph, self.widest = torch_pruning.DependencyGraph(), widest
        self.index = torch_pruning._helpers._HybridIndex
        self.unmapped: set[Any] = set()
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            try:
                self.graph.build_dependency(
                    model, example_input, lambda *given: list(tensors_in(call(*given)).values()), verbose=False
                )
            except Exception:
                self._map_one_by_one(torch_pruning.dependency.index_mapping.update_index_mapping)

    def _map_one_by_one(self, update: Any) -> None:
        """One operator that cannot be mapped must cost only the channels that pass through it."""
        self.graph.module2node = getattr(self.graph, "module2node", {})
        for module, node in self.graph.module2node.items():
            alone = copy.copy(self.graph)
            alone.module2node = {module: node}
            try:
                update(alone)
            except Exception:
                self.unmapped.add(node)

    def __contains__(self, module: nn.Module) -> bool:
        return module in self.graph.module2node

    def _mapped(self, dependency: Any, indices: list[Any]) -> list[Any]:
        """Around a transformer's reshapes the index maps feed on each other, until memory runs out."""
        for mapping in filter(None, dependency.index_mapping):
            try:
                indices = mapping(indices)
            except Exception as error:
                raise UnfollowableError from error
            if len(indices) > self.widest or any(not 0 <= index.idx < self.widest for index in indices):
                raise UnfollowableError
        return indices

    def reach(self, root: nn.Module, width: int) -> Reach:
        """Everything that shares the output channels of `root`."""
        nodes, handler = self.graph.module2node, self.graph.get_pruner_of_module(root).prune_out_channels
        pending = [(nodes[root], handler, [self.index(idx=channel, root_idx=channel) for channel in range(width)])]
        seen: set[object] = set()
        found: Reach = {}
        while pending:
            node, handler, indices = pending.pop()
            outputs = self.graph.is_out_channel_pruning_fn(handler)
            if (state := (node, outputs, tuple(indices))) in seen or not indices:
                continue
            seen.add(state)
            if node in self.unmapped or len(seen) > _VISITS_PER_NODE * len(nodes):
                raise UnfollowableError
            channels = found.setdefault((node.module, outputs), {})
            for index in indices:
                channels.setdefault(index.idx, index.root_idx)
            for dependency in (d for d in node.dependencies if d.is_triggered_by(handler)):
                pending.append((dependency.target, dependency.handler, self._mapped(dependency, indices)))
        return found
