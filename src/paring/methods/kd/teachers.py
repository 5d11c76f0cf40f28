"""A frozen teacher as an int8 file in ONNX Runtime, which on a CPU takes a third of the time."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.ranges import calibrate
from paring.calibration.rounding import round_in_turn
from paring.errors import ParingError, ParingWarning
from paring.graph.calls import call, copy_of
from paring.graph.inputs import Inputs
from paring.layers.folds import fold_bn
from paring.layers.grids import quantize
from paring.layers.recipe import recipe_of
from paring.methods.kd.features import with_last_map
from paring.plugins.registry import TARGETS
from paring.scoring.logits import logits_of
from paring.targets.backend import backend_of
from paring.targets.graphs import ExportOptions, Graph

TeacherOutput = tuple[Tensor, Tensor | None]
"""A teacher's logits, and its last feature map if that is wanted."""
_TOLERATED = 0.1  # the error of the logits, against their spread


def teacher_output(teacher: nn.Module, inputs: Inputs, *, features: bool) -> TeacherOutput:
    output, rows = with_last_map(teacher, inputs) if features else (call(teacher, inputs), None)
    return logits_of(output), rows


class _Teaching(nn.Module):
    def __init__(self, teacher: nn.Module, features: bool) -> None:
        super().__init__()
        self.teacher, self.features = teacher, features

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part for part in teacher_output(self.teacher, x, features=self.features) if part is not None)


class IntegerTeacher:
    """Calibrated on all of `batches` but the last, on which it is checked. It raises if it cannot stand in."""

    def __init__(self, teacher: nn.Module, batches: Sequence[Any], *, features: bool) -> None:
        if not isinstance(batches[0], Tensor) or "quant" in recipe_of(teacher):
            raise ParingError("it takes more than one tensor, or is quantized already")
        model, example, known = copy_of(teacher), batches[0][:2], batches[:-1] or batches
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", ParingWarning)
            if "fold" not in recipe_of(model):
                fold_bn(model, example_input=example)
            grids: dict[str, Any] = {"weight_quantize_type": "fixed", "activation_quantize_type": "fixed"}
            quantize(model, weight_bits=7, example_input=example, placement="auto", activation_grid="auto", **grids)
            calibrate(model, known, method="relative")
            round_in_turn(model, known, rounding=False)
            graph = Graph(model, example, ExportOptions(around=lambda inner: _Teaching(inner, features)))
            artifact = backend_of(TARGETS["cpu"]).write({"model": graph}, Path(folder))
            self.session, self.shape = artifact.runners["model"], example.shape[1:]
        with torch.no_grad():
            expected = teacher_output(teacher, batches[-1], features=False)[0].float()
        error = float((self(batches[-1])[0] - expected).norm() / (expected - expected.mean(0)).norm().clamp_min(1e-30))
        if not error <= _TOLERATED:
            raise ParingError(f"its logits would be {error:.0%} off")

    def __call__(self, x: Tensor) -> TeacherOutput:
        logits, *rest = self.session.predict(x.float()).values()
        return logits, rest[0] if rest else None
