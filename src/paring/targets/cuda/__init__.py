"""Registering `target=cuda`, which is PyTorch on an NVIDIA GPU, with its int8, FP8 and 2:4 sparse kernels."""

from paring.config.schema import Config
from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.system.files import PlainData
from paring.targets.cuda.standalone import cuda_graph, load
from paring.targets.cuda.usage import cuda_call, full_speed_section, notes_on_timing

_USUAL_BATCH = 64  # the batch size to time at, if the user's own loader makes the batches
_UNUSED_KEYS = ("quant.placement", "quant.float_layers", "export.latency_threads", "export.weight_storage")


def _defaults(config: Config) -> PlainData:
    """Return the config's defaults for this target: 8 bits, and timing at the run's batch size."""
    batch = _USUAL_BATCH if config.data.kind == "custom" else config.data.batch_size
    return {"quant.weight_bits": 8, "quant.activation_bits": 8, "export.latency_batch": batch}


register(
    Target(
        "cuda",
        "PyTorch on a GPU",
        f"{__name__}.backend.CudaBackend",
        file_name="model.pt2",
        requires="the release of PyTorch that wrote it (see summary.json)",
        packages=("torch",),
        script=(cuda_graph, load),  # the functions that are copied into a run's `predict.py`
        fuses=True,  # a conv adds its shortcut and applies its activation before its output is rounded
        zero_points=False,  # every quantized tensor is signed, and symmetric around zero
        products_only=True,  # only matrix products have kernels of low precision, and all else runs in 16 bits
        expands_weights=False,  # a layer that computes in 16 bits has weights of 16 bits
        packs_bits=False,  # a weight takes a whole byte, however few bits it has
        formats=("int", "fp8"),
        # Tasks and methods state their needs in these words. `paring.plugins.needs` explains each.
        supports=("graph", "language model", "whole model", "other sizes", "scan"),
        defaults=_defaults,
        unused=lambda config: [(_UNUSED_KEYS, "target=cuda has no use for it")],  # keys without effect, and the reason
        usage=lambda summary, path: cuda_call(summary, path.name),
        notes=notes_on_timing,
        documents=full_speed_section,  # further text for the run's README
    )
)
