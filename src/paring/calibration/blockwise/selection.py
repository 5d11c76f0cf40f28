"""The layers of a language model that a method may act on."""

from torch import nn

from paring.config.schema import PluginConfig, SensitivityConfig
from paring.graph.blocks import is_exempt, weight_of
from paring.graph.trees import NamedTensors
from paring.layers.coverage import EXCLUDED, OUTSIDE
from paring.layers.recipe import note_skipped, recipe_of
from paring.layers.selection import matching, nothing_to_do


def candidates(model: nn.Module) -> NamedTensors:
    """Return the weight of each layer that may be compressed, as [outputs, inputs].

    It also writes to the model's recipe, which is the record of how the model is compressed. It lists the layers there,
    and notes the other weights as skipped by "all" methods.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Embedding)}
    # The recipe calls a layer "exposed" if code outside its own forward reads its weight. Here none counts as such.
    recipe_of(model)["layers"] = {name: {"exposed": False} for name in layers}
    for name, layer in layers.items():
        if is_exempt(layer) and not hasattr(layer, "exemption_needs_no_note"):
            note_skipped(model, name, "all", OUTSIDE)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and name.removesuffix(".weight") not in layers:
            note_skipped(model, name, "all", "it is not the weight of a linear layer")
    return {name: weight_of(layer) for name, layer in layers.items() if not is_exempt(layer)}


def chosen(model: nn.Module, settings: PluginConfig | SensitivityConfig, method: str) -> list[str]:
    """Return the names of the candidates that the method's settings do not exclude. Note the others as skipped.

    `method` is the config section that the `settings` are from, such as "prune". Raise if no candidate is left.
    """
    weights = candidates(model)
    excluded = matching(model, settings.exclude, f"{method}.exclude")  # the layers that these globs name
    remaining = []
    for name in weights:
        if name in excluded:
            note_skipped(model, name, method, EXCLUDED)
        else:
            remaining.append(name)
    if not remaining:
        raise nothing_to_do(model, method)
    return remaining
