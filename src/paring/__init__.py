"""Prune and quantize PyTorch models. Names load on first use, so that the command line starts fast."""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": ("ParingError", "ParingWarning"),
    "sparsity.nm": ("check_sparsity", "nm_mask"),
    "sparsity.unstructured": ("calculate_density",),
    "layers.pruning": ("prune_magnitude", "prune_nm", "decay_pruned_weights"),
    "layers.inputs": ("Call",),
    "layers.masks": ("keep_zeros",),
    "layers.second_order": ("prune_obs",),
    "layers.channel_pruning": ("prune_channels",),
    "layers.permuting": ("permute_channels",),
    "layers.folding": ("fold_bn", "freeze_bn", "unfreeze_bn", "reestimate_bn"),
    "layers.quantizing": ("quantize",),
    "layers.calibration": ("calibrate", "round_weights"),
    "layers.sync": ("sync_weights_to", "get_weights", "set_weights"),
    "layers.checkpoints": ("save",),
    "analysis.accounting": ("describe_layers", "skipped_layers", "compressed_share"),
    "analysis.scanning": ("Scanner",),
    "analysis.probes": ("probes_for",),
    "export.onnx_file": ("export_onnx",),
    "export.safetensors_file": ("export_safetensors",),
    "callbacks.pruning": ("ASP", "GradualPruning", "MagnitudePruning", "SecondOrderPruning", "SRSTE"),
    "callbacks.sensitive": ("SensitivePruning",),
    "callbacks.structured": ("ChannelPruning",),
    "callbacks.quantization": ("LSQ", "PTQ", "QAT"),
    "callbacks.normalization": ("BNFolding", "BNReestimation"),
    "callbacks.ema": ("EMA",),
    "callbacks.distillation": ("Distillation", "distillation_loss"),
    "callbacks.selection": ("CompressedCheckpoint", "CompressedEarlyStopping"),
    "callbacks.reseeding": ("Reseeding",),
    "app.restoring": ("load",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'paring' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paring.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
