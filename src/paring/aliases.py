"""The import paths of earlier releases, which programs and pickled models name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "analysis.accounting": "analysis.accounts",
    "analysis.scanning": "analysis.scanner",
    "app": "",
    "app.assembling": "pipeline.assembly",
    "app.baseline": "pipeline.baseline",
    "app.children": "runs.children",
    "app.cli": "cli.main runs.process",
    "app.composing": "cli.composition runs.commands",
    "app.defaults": "config.defaults",
    "app.distributing": "pipeline.ranks",
    "app.findings": "pipeline.findings",
    "app.fitting": "pipeline.trainer",
    "app.launching": "cli.train pipeline.job",
    "app.measuring": "pipeline.measurement",
    "app.methods": "pipeline.methods",
    "app.monitoring": "pipeline.monitor",
    "app.process": "runs.process",
    "app.provenance": "runs.provenance",
    "app.records": "runs.records",
    "app.redaction": "runs.redaction",
    "app.reporting": "runs.reports cli.report",
    "app.restoring": "pipeline.stored cli.export",
    "app.resuming": "cli.resumption runs.commands",
    "app.run_folder": "runs.folder",
    "app.saving": "pipeline.saver",
    "app.schema": (
        "config.schema values callbacks.options Pruning=callbacks.options.Selecting "
        "Scheduled=callbacks.options.ByRank Asp=methods.asp.AspOptions Srste=methods.srste.SrsteOptions "
        "Obs=methods.obs.ObsOptions Magnitude=methods.magnitude.MagnitudeOptions "
        "Gradual=methods.gradual.GradualOptions Sensitive=methods.sensitive.SensitiveOptions "
        "Channel=methods.channels.ChannelOptions Qat=methods.qat.QatOptions Ptq=methods.ptq.PtqOptions "
        "Fold=methods.fold.FoldOptions Ema=methods.ema.EmaOptions Kd=methods.kd.KdOptions "
    ),
    "app.sensitivity": "pipeline.scan",
    "app.sweeping": "cli.sweep",
    "app.terminal": "runs.terminal runs.verdict",
    "app.training": "pipeline.stages",
    "app.validation": "config.validation errors",
    "callbacks.distillation": "methods.kd.callback",
    "callbacks.normalization": "methods.fold.callback methods.bn.callback",
    "callbacks.pruning": " ".join(f"methods.{m}.callback" for m in ("magnitude", "gradual", "asp", "obs", "srste")),
    "callbacks.quantization": "methods.qat.callback methods.lsq.callback methods.ptq.callback",
    "callbacks.ema": "methods.ema.callback",
    "callbacks.sensitive": "methods.sensitive.callback",
    "callbacks.structured": "methods.channels.callback",
    "data.decoding": "data.images",
    "data.folder_reading": "data.folder_images",
    "data.loading": "data.batches",
    "export.deploying": "export.deployable",
    "graph.channel_edits": "graph.channels.edits",
    "graph.channel_groups": "graph.channels.groups",
    "layers.calibration": "solvers.calibration solvers.rounding layers.grids",
    "layers.channel_edits": "graph.channels.edits",
    "layers.channel_groups": "graph.channels.groups",
    "layers.channel_pruning": "methods.channels.planner",
    "layers.channel_scores": "methods.channels.scores",
    "layers.folding": "layers.folds",
    "layers.fusing": "analysis.kernels.fusion",
    "layers.layer_samples": "solvers.layer_samples",
    "layers.macs": "analysis.macs",
    "layers.patches": "solvers.patches",
    "layers.permuting": "solvers.channel_order",
    "layers.pruning": "layers.pruners layers.masks",
    "layers.quantizing": "layers.grids",
    "layers.rewiring": "layers.rewired",
    "layers.running": "graph.calls graph.inputs graph.layouts",
    "layers.second_order": "solvers.second_order",
    "layers.stepping": "graph.cursor",
    "layers.threads": "analysis.kernels.threads",
    "layers.tracing": "graph.traces",
    "layers.winograd": "analysis.kernels.winograd",
    "models.building": "models.builders targets",
    "task": "Classification=pipeline.module.TrainingModule pipeline.module pipeline.optimization tasks.class_scores",
}
"""{a module that is gone: those that hold its names now}. `old=module.new` is a name that has changed too."""


class _Alias(ModuleType):
    """Reads and writes each name where it lives now."""

    def _home(self, name: str) -> tuple[ModuleType, str] | None:
        for entry in () if name.startswith("__") else MOVED[self.__name__.removeprefix("paring.")].split():
            old, _, place = entry.rpartition("=")
            if old in ("", name):
                module, _, new = place.rpartition(".") if old else (place, "", name)
                if hasattr(home := importlib.import_module(f"paring.{module}"), new):
                    return home, new
        return None

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        if (home := self._home(name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(*home)

    def __setattr__(self, name: str, value: Any) -> None:
        if (home := self._home(name)) is None:
            super().__setattr__(name, value)
        else:
            vars(self).setdefault("_replaced", {}).setdefault(name, getattr(*home))
            setattr(*home, value)

    def __delattr__(self, name: str) -> None:
        """Patching tools undo a name that is not in the module's own dict by deleting it."""
        if name in vars(self).get("_replaced", {}) and (home := self._home(name)):
            setattr(*home, self._replaced.pop(name))
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        entries = [entry.partition("=") for entry in MOVED[self.__name__.removeprefix("paring.")].split()]
        return [
            n for a, renamed, _ in entries for n in ([a] if renamed else dir(importlib.import_module(f"paring.{a}")))
        ]


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        path = name.removeprefix("paring.")
        return ModuleSpec(name, self, is_package=not MOVED[path]) if path != name and path in MOVED else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.insert(0, _Finder())
