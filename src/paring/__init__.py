"""Prune and quantize PyTorch models. Names load on first use, so that the command line starts fast."""

import importlib
import importlib.util
from functools import cache
from typing import Any

from paring import migrations
from paring.plugins.registry import METHODS, register_folders

__version__ = "0.1.0"

migrations.register_pickled_modules()  # so that pickles which name a module by an earlier path still load
# Importing the folders in these packages registers the built-in methods, tasks and targets.
for _package in ("methods", "tasks", "targets"):
    register_folders(f"paring.{_package}")

_NAMES_BY_MODULE = {  # the public names, by the module that defines them
    "api": ("compress", "Result"),
    "errors": ("ParingError", "ParingWarning"),
    "graph.trees": ("Call",),
    "reports.curves": ("load_runs",),
    "formats.nm": ("check_sparsity", "nm_mask"),
    "formats.unstructured": ("calculate_density",),
    "layers.pruners": ("prune_magnitude", "prune_nm", "decay_pruned_weights"),
    "layers.masks": ("keep_zeros",),
    "calibration.second_order": ("prune_obs",),
    "calibration.channel_order": ("permute_channels",),
    "layers.folds": ("fold_bn", "freeze_bn", "unfreeze_bn", "reestimate_bn"),
    "layers.recipe": ("submodel",),
    "layers.grids": ("quantize",),
    "calibration.ranges": ("calibrate",),
    "calibration.rounding": ("round_weights", "round_in_turn"),
    "layers.sync": ("sync_weights_to", "get_weights", "set_weights"),
    "layers.accounts": ("describe_layers", "skipped_layers", "compressed_share"),
    "calibration.scans.scanner": ("Scanner",),
    "calibration.scans.probes": ("probes_for",),
    "targets.onnx.onnx_file": ("export_onnx",),
    "targets.onnx.packed_file": ("export_packed",),
    "layers.safetensors_file": ("export_safetensors",),
    "layers.checkpoints": ("save",),
    "run.stored": ("load",),
    "callbacks.selection": ("CompressedCheckpoint", "CompressedEarlyStopping"),
    "callbacks.reseeding": ("Reseeding",),
    "callbacks.base": ("CompressionCallback",),
    "callbacks.order": ("Stage",),
    "tasks.custom.scorer": ("CustomTask",),
    "plugins.options": ("Options", "option"),
    "plugins.method": ("Method",),
    "plugins.task": ("Task", "TaskOptions"),
    "plugins.target": ("Target",),
    "plugins.registry": ("register",),
    "tasks.task": ("TaskHandler",),
    "targets.backend": ("Backend",),
    "targets.graphs": ("Graph",),
    "targets.runner": ("Runner",),
    "targets.programs": ("export_program",),
}


@cache
def _module_by_name() -> dict[str, str]:
    """Return the module of each public name: those listed above, and the callbacks and exports of Paring's methods."""
    modules = {name: f"paring.{module}" for module, names in _NAMES_BY_MODULE.items() for name in names}
    for group in METHODS.values():  # a group is the methods of one config section, such as `prune`
        for method in group.values():
            for path in (method.callback, *method.exports):
                if isinstance(path, str) and path.startswith("paring."):
                    module, _, name = path.rpartition(".")
                    modules[name] = module
    return modules


def __getattr__(name: str) -> Any:
    """Import a public name from its module. Python calls this for any name that the package does not have."""
    if name == "__all__":
        return sorted(_module_by_name())
    # The name of a submodule is refused here, so that `from paring import name` goes on to import that submodule.
    if name.startswith("_") or importlib.util.find_spec(f"paring.{name}") or name not in _module_by_name():
        raise AttributeError(f"module 'paring' has no attribute {name!r}")
    return getattr(importlib.import_module(_module_by_name()[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_module_by_name()]
