"""The samples to which one layer of a partly pruned model is refitted: its inputs, and the outputs that it should give.

The inputs come from the model as pruned so far, and the outputs from the dense model. A residual branch is a special
case. If the dense model computes `y + s` and pruning has changed the shortcut from `s` to `t`, the branch should now
give `y + (s - t)`, so that the sum stays the same.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from paring.graph.calls import copy_of
from paring.graph.inputs import Inputs
from paring.graph.modes import TorchFunction
from paring.graph.placeholders import filled
from paring.graph.traces import UntraceableError, kind_of, sole_consumer, trace
from paring.graph.trees import first_tensor
from paring.graph.walker import Stop, Walker
from paring.graph.weights import per_row
from paring.layers.adoption import make_compressible
from paring.layers.folds import find_pairs
from paring.layers.norm import has_tail, norm_scale

Sample = tuple[Tensor, Tensor]
"""A layer's input in the model as pruned so far, and the output that it should give."""


class _Branch(TorchFunctionMode):
    """Follows the output of a residual branch's last layer through one pass, and stops the pass at the residual add.

    It records the layer's `input` and `output`, and the `shortcut` that is added. `value` is the tensor that it is
    following, which starts as the output of the layer's norm, or of the layer if it has none.
    """

    value: Tensor | None = None
    shortcut: Any = None

    def on_layer(self, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        # A `Walker` passes placeholders for tensors that it has skipped. `filled` replaces them by their values.
        self.input = first_tensor(filled([args, kwargs])).clone()
        self.output = output.clone()

    def on_branch_end(self, _: nn.Module, args: Any, output: Tensor) -> None:
        self.value = output

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_value = self.value is not None and any(operand is self.value for operand in args)
        if reads_value and func.__name__ in ("add", "add_"):
            others = [operand for operand in args if operand is not self.value]
            self.shortcut = filled(others[0])
            raise Stop  # the `Walker` catches this, and ends the pass
        result = func(*args, **(kwargs or {}))
        if reads_value and isinstance(result, Tensor):  # dropout and the like, which do nothing in evaluation
            self.value = result
        return result


class Sampler:
    """Walks the pruned and the dense model side by side. A `Walker` gives the inputs of a model's layers in turn."""

    def __init__(
        self, model: nn.Module, batches: Sequence[Inputs], memory_mb: float, dense: nn.Module | None = None
    ) -> None:
        """Prepare both walks. By default, `dense` is a copy of `model` as it is now.

        `memory_mb` limits the activations that the two walkers hold together.

        A `dense` is passed in if whole layers have been removed from `model`, so that the shortcuts of the two do not
        correspond. The graph then stays empty, so that no layer makes up for its shortcut.
        """
        self.model = model
        self.batches = batches
        self.pairs = find_pairs(model, batches[0])  # maps a layer's name to that of the batch norm after it
        self.norms: dict[str, Any] = {name: model.get_submodule(norm) for name, norm in self.pairs.items()}
        self.graph = fx.Graph()
        if dense is None:
            dense = copy_of(model)
            with suppress(UntraceableError):
                self.graph = trace(model, batches[0], hooks="skip")
        # `make_compressible` returns a model's conv and linear layers by name. The walkers can stop at those.
        self.pruned_walker = Walker(model, batches, make_compressible(model).values(), memory_mb=memory_mb / 2)
        self.dense_walker = Walker(dense, batches, make_compressible(dense).values(), memory_mb=memory_mb / 2)

    def _shortcut_factor(self, name: str) -> Tensor | None:
        """Return the factor for each channel that turns a change after the layer's norm into a change before it.

        Return None unless the layer's output goes into a residual add and nowhere else.
        """
        nodes = self.graph.find_nodes(op="call_module", target=name)
        if len(nodes) != 1:  # the layer is called several times, or the graph is empty
            return None
        factor = torch.ones(())
        consumer = sole_consumer(nodes[0])
        norm = self.norms.get(name)
        if consumer is not None and norm is not None:
            if has_tail(norm):  # the norm ends in further steps, such as an activation
                return None
            scale = norm_scale(norm)  # what the norm multiplies each channel by
            # This is about 1 / scale. It falls towards zero where the scale is below a tenth of the median one, since a
            # channel that the norm nearly switches off cannot make up for anything.
            factor = scale / (scale.square() + (0.1 * scale.abs().median()).square() + 1e-20)
            consumer = sole_consumer(consumer)
        # Pass over the steps that do nothing in evaluation, such as dropout.
        while consumer is not None and kind_of(self.model, consumer) == "identity":
            consumer = sole_consumer(consumer)
        if consumer is None or kind_of(self.model, consumer) != "add" or len(consumer.all_input_nodes) != 2:
            return None
        return factor

    def _branches(self, walker: Walker, name: str) -> Iterator[_Branch]:
        """Yield what the branch that ends in this layer has seen, for each batch."""
        layer = walker.model.get_submodule(name)
        end = walker.model.get_submodule(self.pairs.get(name, name))
        walker.advance(layer)  # so that each pass starts just before this layer
        with walker.resumed() as run_batch:
            for batch in range(len(self.batches)):
                branch = _Branch()
                on_layer = layer.register_forward_hook(branch.on_layer, with_kwargs=True)
                with on_layer, end.register_forward_hook(branch.on_branch_end), branch:
                    run_batch(batch)
                yield branch

    def samples(self, name: str) -> Iterator[Sample]:
        """Yield a sample for each call of the layer, in every batch.

        If the layer ends a residual branch, its targets also make up for the error that pruning left in the shortcut.
        """
        factor = self._shortcut_factor(name)
        if factor is None:
            dense_layer = self.dense_walker.model.get_submodule(name)
            pruned_calls = self.pruned_walker.calls(self.model.get_submodule(name))
            for pruned, dense in zip_longest(pruned_calls, self.dense_walker.calls(dense_layer)):
                # A call is left out if only one of the models makes it, or if its input has another shape in the other.
                if pruned and dense and first_tensor(pruned).shape == first_tensor(dense).shape:
                    yield first_tensor(pruned), dense_layer(*dense.args, **dense.kwargs)
            return
        branches = zip(self._branches(self.pruned_walker, name), self._branches(self.dense_walker, name), strict=True)
        for pruned_branch, dense_branch in branches:
            target = dense_branch.output
            # A shortcut that is a number, or is broadcast, is not made up for.
            if getattr(dense_branch.shortcut, "shape", None) == target.shape:
                drift = dense_branch.shortcut - pruned_branch.shortcut
                # `per_row` shapes the factors to broadcast along a tensor's first axis. `drift[0]` only drops the batch
                # axis, so that the channels come first. Its values are not used.
                target = target + drift * per_row(factor.to(drift.device), like=drift[0])
            yield pruned_branch.input, target
