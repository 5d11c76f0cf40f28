"""Registering `target=executorch`, which is PyTorch's runtime for phones and small boards.

On a CPU, ExecuTorch hands as much of a model as it can to XNNPACK, a library of fast kernels. A group is a run of
consecutive weights in one row that share a scale.
"""

from collections.abc import Sequence

from paring.config.plugins import bit_width_sections
from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.system.files import PlainData
from paring.targets.executorch.standalone import load
from paring.targets.executorch.usage import notes_on_kernels, phone_sections, python_call

GROUP_MULTIPLE = 32  # XNNPACK's groups hold a multiple of this many weights
PACKED_BITS = 4  # a linear layer's weights of up to this many bits are stored two in a byte, and may have groups
_DEFAULT_WEIGHT_BITS = 8  # no kernel of XNNPACK overflows with 8-bit weights, so 7 bits would gain nothing


def _takes_groups(shape: Sequence[int], bits: int, size: int) -> bool:
    """Return whether a weight of this `shape` can have a scale for each group of `size`.

    It must be a matrix of few bits, whose rows split into whole groups.
    """
    return len(shape) == 2 and bits <= PACKED_BITS and shape[1] % size == 0


def _weight_bits(section: PlainData) -> int:
    """Return the `weight_bits` of `quant` or of one of its overrides, or the default if that section sets none."""
    return section.get("weight_bits") or _DEFAULT_WEIGHT_BITS


def _check(config: Config) -> None:
    """Refuse the quantization settings that XNNPACK has no kernel for."""
    quant = config.quant
    sections = bit_width_sections(config)  # `quant` itself, and each of its overrides for single layers
    for section in sections:
        if _weight_bits(section) > 8:
            raise ParingError("ExecuTorch has no kernel for quant.weight_bits above 8; exclude such a layer instead")
        if section.get("activation_bits") not in (8, None):
            raise ParingError(
                "ExecuTorch rounds activations to 8 bits, so quant.activation_bits cannot be another number"
            )
    if quant.symmetric is False:  # it is None if the chosen method has no such key
        raise ParingError("ExecuTorch's weights have no zero points, so it cannot run quant.symmetric=false")
    if quant.activation_quantize_type == "abs_max":
        raise ParingError(
            "ExecuTorch cannot run quant.activation_quantize_type=abs_max; for ranges that are found at run time, set "
            "quant.placement=inputs"
        )
    if quant.group_size:
        some_layers_take_groups = any(_weight_bits(section) <= PACKED_BITS for section in sections)
        if quant.group_size % GROUP_MULTIPLE != 0 or not some_layers_take_groups:
            raise ParingError(
                f"ExecuTorch takes quant.group_size only as a multiple of {GROUP_MULTIPLE}, and with quant.weight_bits "
                f"of at most {PACKED_BITS}"
            )


register(
    Target(
        name="executorch",
        title="ExecuTorch",
        backend=f"{__name__}.backend.ExecuTorchBackend",
        file_name="model.pte",
        requires="ExecuTorch 1.5",
        packages=("executorch", "torch"),
        script=(load,),  # the functions that are copied into a run's `predict.py`
        dynamic_inputs=True,  # a layer can find the range of its input at run time, and round that input by itself
        float_gates=True,  # a hard-swish is computed in float, so the hard sigmoid in it is not rounded
        expands_weights=False,  # a layer that computes in float has float weights
        takes_groups=_takes_groups,
        group_scales="bfloat16",  # the type in which the file stores the groups' scales
        packs_bits=False,  # a weight takes a byte or half of one, so not every bit less makes the file smaller
        # Tasks and methods state their needs in these words. `paring.plugins.needs` explains each.
        supports=("graph", "suppression", "whole model", "other sizes", "scan"),
        defaults=lambda config: {"quant.weight_bits": _DEFAULT_WEIGHT_BITS},
        check=_check,
        # These are the config's keys that have no effect, and the reason.
        unused=lambda config: [(("export.weight_storage",), "ExecuTorch stores every weight as signed integers")],
        usage=python_call,  # the lines of code that run the file
        notes=notes_on_kernels,  # what the terminal says about the file
        documents=phone_sections,  # further text for the run's README
    )
)
