"""Prune and quantize PyTorch models. Names load on first use, so that the command line starts fast."""

import importlib
from typing import Any

from paring import aliases

__version__ = "0.1.0"

aliases.install()

_HOMES = {
    "errors": ("ParingError", "ParingWarning"),
    "sparsity.nm": ("check_sparsity", "nm_mask"),
    "sparsity.unstructured": ("calculate_density",),
    "layers.pruners": ("prune_magnitude", "prune_nm", "decay_pruned_weights"),
    "trees": ("Call",),
    "layers.masks": ("keep_zeros",),
    "solvers.second_order": ("prune_obs",),
    "methods.channels.planner": ("prune_channels",),
    "solvers.channel_order": ("permute_channels",),
    "layers.folds": ("fold_bn", "freeze_bn", "unfreeze_bn", "reestimate_bn"),
    "layers.grids": ("quantize",),
    "solvers.calibration": ("calibrate", "round_weights"),
    "layers.sync": ("sync_weights_to", "get_weights", "set_weights"),
    "layers.checkpoints": ("save",),
    "analysis.accounts": ("describe_layers", "skipped_layers", "compressed_share"),
    "analysis.scanner": ("Scanner",),
    "analysis.probes": ("probes_for",),
    "export.onnx_file": ("export_onnx",),
    "export.safetensors_file": ("export_safetensors",),
    "callbacks.pruning": ("ASP", "GradualPruning", "MagnitudePruning", "SecondOrderPruning", "SRSTE"),
    "methods.sensitive.callback": ("SensitivePruning",),
    "methods.channels.callback": ("ChannelPruning",),
    "callbacks.quantization": ("LSQ", "PTQ", "QAT"),
    "callbacks.normalization": ("BNFolding", "BNReestimation"),
    "methods.ema.callback": ("EMA",),
    "methods.kd.callback": ("Distillation", "distillation_loss"),
    "callbacks.selection": ("CompressedCheckpoint", "CompressedEarlyStopping"),
    "callbacks.reseeding": ("Reseeding",),
    "pipeline.stored": ("load",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'paring' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paring.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
