"""Finding the settings that cannot apply to a file which holds only weights, and no graph of the model's forward pass.

Nothing here loads torch.
"""

from paring.config.plugins import bit_width_sections
from paring.config.schema import Config
from paring.plugins.needs import IdleKeys

_GRAPH_KEYS = ("export.dynamic_axes", "export.smallest", "export.weight_storage", "export.min_agreement")


def rounds_inputs(config: Config) -> bool:
    """Return whether the config asks for any layer's activations to be quantized."""
    # `bit_width_sections` gives the section `quant` and each of its overrides for single layers.
    return any(widths.get("activation_bits") for widths in bit_width_sections(config))


def has_groups(config: Config) -> bool:
    """Return whether the config asks for a scale for each group of weights, or for zero points."""
    return bool(config.quant.group_size) or config.quant.symmetric is False


def unused_keys(config: Config) -> IdleKeys:
    """Return the keys that have no effect on a file of weights, with the reason."""
    return [(_GRAPH_KEYS, "a language model does not ship as a graph")]
