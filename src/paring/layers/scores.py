"""Calling a user's function on each weight, to get its scores, its mask or its rounded values.

Such a function is called a rule. It gets the weight, and any statistics that its parameters name, as in
`lambda weight, input_rms: weight.abs() * input_rms`. `Evidence` holds the data that those statistics are computed from.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.scores import SCORES
from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.graph.trees import NamedTensors
from paring.graph.weights import WEIGHTED, channel_axis, groups_of
from paring.layers.compressed import per_input
from paring.layers.gradients import Evidence, flow, mean_gradient
from paring.layers.grids import in_float
from paring.layers.masks import Layers, keepable_weights
from paring.layers.recipe import note_fallback
from paring.layers.watching import hooked
from paring.system.seeding import kept_generators, seed_everything
from paring.system.user_code import KeywordFilter

Score = str | Callable[..., Tensor]
"""The name of a built-in score, a function, or a function's import path.

The function maps a weight to scores of the same shape. The weights with the highest scores are kept.
"""


def _input_rms(model: nn.Module, layers: Layers, evidence: Evidence) -> NamedTensors:
    """Return the root mean square of each layer's input channels, shaped to broadcast over the layer's weight."""
    sums: dict[nn.Module, Any] = {}  # for each layer, the sum of squares of each input channel, and the number of rows

    def add_squares(layer: nn.Module, args: tuple[Tensor], output: object) -> None:
        channels_last = args[0].movedim(channel_axis(layer), -1)
        rows = channels_last.reshape(-1, channels_last.shape[-1]).float()  # [samples x positions, channels]
        total, count = sums.get(layer, (0.0, 0))
        sums[layer] = total + rows.square().sum(0), count + len(rows)

    hooks = {layer: add_squares for layer in layers.values() if isinstance(layer, WEIGHTED)}  # convs and linears
    batches = evidence.inputs()  # this may try the model on a batch, which the hooks must not count
    batch_count = 0
    with hooked(hooks), evaluating(model), in_float(model):  # `in_float` switches the quantizers off
        for inputs in batches:
            call(model, inputs)  # this makes the hooks fill `sums`
            batch_count += 1
    if not batch_count:
        raise ParingError("a function that takes input_rms needs batches of the model's inputs")
    result = {}
    for name, layer in layers.items():
        weight = layer.raw_weight
        if layer not in sums:
            note_fallback(model, name, "its input_rms is 1: the parent uses the weight directly")
        # A layer that was never called gets a sum of one for each input channel, over one row.
        total, count = sums.get(layer, (weight.new_ones(groups_of(layer) * weight.shape[1]), 1))
        result[name] = per_input(layer, (total / count).sqrt(), weight)
    return result


_STATISTICS: dict[str, Callable[..., Any]] = {
    "input_rms": _input_rms,
    "gradient": mean_gradient,
    "fisher": partial(mean_gradient, squared=True),
    "flow": flow,
    "movement": lambda model, layers, evidence: evidence.movement,
}
"""For each statistic that a rule may take, the function that gives it for every layer."""
OFFERED = ("name", "layer", *_STATISTICS)
"""The parameters that a score's function may have after the weight. It is passed only those that it names."""


def rule_for(score: Score) -> KeywordFilter | None:
    """Return the rule that `score` names, or None for magnitudes. Refuse one that needs an argument not `OFFERED`."""
    if score == "magnitude":
        return None
    rule = KeywordFilter(SCORES.get(score, score) if isinstance(score, str) else score, "prune.score")
    rule.require_among(OFFERED)
    return rule


def answer_of(
    rule: KeywordFilter, weight: Tensor, name: str, layer: nn.Module, step: int, seed: int = 0, **offered: Any
) -> Tensor:
    """Call `rule` on one weight, and refuse an answer that is not finite or not of the weight's shape.

    The rule gets those of `name`, `layer` and `offered` that it has parameters for. The training `step` and `seed` only
    seed the random numbers that it may draw.
    """
    if seed:  # the default seed, 0, is left out of what the generators are seeded from
        seed_everything("rule", step, name, seed)
    else:
        seed_everything("rule", step, name)
    answer = rule(weight, name=name, layer=layer, **offered)
    if not isinstance(answer, Tensor) or answer.shape != weight.shape:
        description = tuple(answer.shape) if isinstance(answer, Tensor) else f"a {type(answer).__name__}"
        raise ParingError(f"{rule} must give a tensor of {tuple(weight.shape)} for {name}, but gives {description}")
    if not answer.isfinite().all():
        raise ParingError(f"{rule} gives NaN or infinite values for {name}")
    return answer.to(weight.device)


@torch.no_grad()
def rule_results(
    rule: KeywordFilter,
    model: nn.Module,
    layers: Layers,
    evidence: Evidence,
    step: int,
    values: NamedTensors | None = None,
    **offered: Any,
) -> NamedTensors:
    """Call `rule` on each layer's weight, or on the layer's entry in `values`, and return the results by name.

    The weight has zeros where it is pruned. `offered` are further keywords, which the rule gets if it names them.
    The rule's random numbers follow from the seed, `step` and the layer, so every rank and every resume draws the same.
    """
    if rule.takes("movement") and evidence.movement is None:
        raise ParingError(f"{rule} needs the steps of a training before it; use it with prune=gradual")
    answers = {}
    with kept_generators():  # restores the random generators' states afterwards
        seed_everything("sample")  # so the statistics are the same whatever was drawn before
        statistics = {key: gather(model, layers, evidence) for key, gather in _STATISTICS.items() if rule.takes(key)}
        for name, layer in layers.items():
            weight = (
                (layer.raw_weight * keepable_weights(layer) if values is None else values[name]).float().contiguous()
            )
            layer_statistics = {key: by_layer[name] for key, by_layer in statistics.items()}
            answers[name] = answer_of(rule, weight, name, layer, step, evidence.seed, **layer_statistics, **offered)
    return answers


def scores_of(model: nn.Module, layers: Layers, score: Score, evidence: Evidence, step: int = 0) -> NamedTensors | None:
    """Return the scores of each layer's weights, or None where `score` is their magnitude."""
    rule = rule_for(score)
    if rule is None:
        return None
    return {name: s.float() for name, s in rule_results(rule, model, layers, evidence, step).items()}


def positive(scores: Tensor) -> Tensor:
    """Return scores that rank the same as `scores` and are all above zero, for code that ranks by magnitude."""
    if scores.min() > 0:
        return scores
    ranks = scores.flatten().argsort(stable=True).argsort()  # sorting twice gives each score's rank, from 0
    return (ranks + 1).reshape(scores.shape).float()
