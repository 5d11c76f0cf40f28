"""ExecuTorch, PyTorch's runtime for phones and small boards, with XNNPACK's kernels for a CPU."""

from collections.abc import Sequence

from paring.config.plugins import widths_in
from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.targets.executorch.standalone import load
from paring.targets.executorch.usage import notes_on_kernels, phone_sections, python_call

GROUP_MULTIPLE = 32  # XNNPACK's groups hold a multiple of this many weights
PACKED_BITS = 4  # a linear layer's weights of up to this many bits are stored two in a byte, and may have groups


def _takes_groups(shape: Sequence[int], bits: int, size: int) -> bool:
    """Return whether a weight can have a scale for each group: it must be a narrow matrix that the groups divide."""
    return len(shape) == 2 and bits <= PACKED_BITS and shape[1] % size == 0


def _check(config: Config) -> None:
    """Refuse the grids that XNNPACK has no kernel for."""
    quant = config.quant
    for widths in widths_in(config):
        if (widths.get("weight_bits") or 8) > 8:
            raise ParingError("ExecuTorch has no kernel for quant.weight_bits above 8; exclude such a layer instead")
        if widths.get("activation_bits") not in (8, None):
            raise ParingError(
                "ExecuTorch rounds activations to 8 bits, so quant.activation_bits cannot be another number"
            )
    if quant.symmetric is False:
        raise ParingError("ExecuTorch's weights have no zero points, so it cannot run quant.symmetric=false")
    if quant.activation_quantize_type == "abs_max":
        raise ParingError(
            "ExecuTorch cannot run quant.activation_quantize_type=abs_max; for ranges that are found at run time, set "
            "quant.placement=inputs"
        )
    if quant.group_size:
        narrowest = min(widths.get("weight_bits") or 8 for widths in widths_in(config))
        if quant.group_size % GROUP_MULTIPLE or narrowest > PACKED_BITS:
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
        dynamic_inputs=True,
        float_gates=True,
        expands_weights=False,
        takes_groups=_takes_groups,
        group_scales="bfloat16",
        packs_bits=False,  # a weight takes a byte, or half of one
        supports=("graph", "suppression", "whole model", "other sizes", "scan"),
        defaults=lambda config: {"quant.weight_bits": 8},  # no kernel of XNNPACK saturates, so 7 bits gain nothing
        check=_check,
        unused=lambda config: [(("export.weight_storage",), "ExecuTorch stores every weight as signed integers")],
        usage=python_call,
        notes=notes_on_kernels,
        documents=phone_sections,
    )
)
