"""Compressing the layers outside a language model's blocks: its embedding and its head.

`stack` is the model taken apart into its blocks, and `work` says how each layer is pruned and rounded. An `Outcome` has
the layers' new weights (`results`) and their N:M patterns. A window is one sequence of calibration tokens.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor

from paring.calibration.blockwise.layer_fits import LayerStats
from paring.calibration.blockwise.work import Outcome, Work, dequantized
from paring.calibration.moments import Moments
from paring.formats.coded import Coded
from paring.graph.blocks import Reached, Stack, States, weight_of
from paring.graph.weights import transposed_if_needed
from paring.system.progress import Progress, counted

_VALUES_AT_ONCE = 1 << 23  # an embedding or a head is rounded in pieces of this many weights
# A tied head shares its weight with the embedding. To account for that second use, this share of the mean of its
# Hessian's diagonal is added to each entry of the diagonal.
_TIED_HEAD_DAMPING = 0.1


def _head_stats(stack: Stack, states: States) -> LayerStats:
    """Return the Hessian of the head's input, as `LayerStats`. `states` are the last block's output for each window."""
    moments = Moments()

    def record(_: object, inputs: tuple[Tensor]) -> None:
        moments.add(inputs[0])
        raise Reached  # ends the pass, since the logits are not needed

    with stack.head.register_forward_pre_hook(record):
        for window in states:
            with suppress(Reached):
                stack.logits(window)
    stats = LayerStats.of(moments, sample_damping=1.0)  # adds inputs / tokens to the damping, against chance patterns
    if stack.is_tied:
        energy = stats.hessian.diagonal()
        energy.add_(_TIED_HEAD_DAMPING * energy.mean())
    return stats


def compress_outside(stack: Stack, work: Work, states: States, progress: Progress) -> Outcome:
    """Prune and round the layers outside the blocks, and return their outcome.

    `states` are the first block's inputs for the calibration text, if there is any. Only a head that gets fewer than 8
    bits uses them: it is rounded to suit the inputs that it has in the dense model. All else needs only the weights.
    """
    outcome = Outcome()
    for name, pruning in work.prunings.items():
        if not stack.in_blocks(name):
            weight = weight_of(stack.model, name)
            # `work.kept` gives the mask that keeps the zeros of an earlier pruning.
            outcome.results[name] = pruning.apply(weight, work.kept(weight), stats=None)
            outcome.patterns[name] = pruning.pattern
    for name, rounding in work.roundings.items():
        if stack.in_blocks(name):
            continue
        stats = None
        # `head_owner` is the head's name, or the embedding's if the two are tied.
        if name == stack.head_owner and states and rounding.form.bits < 8:
            blocks = counted(stack.numbers, "Calibrating the head", progress)
            stats = _head_stats(stack, stack.through(states, blocks))  # `through` runs the states through the blocks
        if name in outcome.results:  # the layer has just been pruned
            weight = dequantized(outcome.results[name])
            outcome.results[name] = rounding.apply(weight, work.kept(weight, pruned=True), stats)
        else:
            weight = weight_of(stack.model, name)
            pieces = weight.split(max(_VALUES_AT_ONCE // weight.shape[1], 1))
            outcome.results[name] = Coded.joined([rounding.apply(piece, work.kept(piece), stats) for piece in pieces])
    return outcome


@contextmanager
def with_weights(stack: Stack, outcome: Outcome) -> Iterator[None]:
    """Give the model the outcome's weights within this context, and then put its own back."""
    with ExitStack() as restore:
        for name, result in outcome.results.items():
            layer = stack.model.get_submodule(name)
            restore.callback(setattr, layer.weight, "data", layer.weight.data)
            # The result is [outputs, inputs]. A layer that stores its weight as [inputs, outputs] needs it transposed.
            layer.weight.data = transposed_if_needed(layer, dequantized(result)).float()
        yield
