"""Running a distillation's fixed teacher, in float or as an int8 file in ONNX Runtime.

On a CPU the int8 file takes a third of the float teacher's time. A model's last feature map is the tensor that it pools
at its end.
"""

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
from paring.methods.kd.features import OutputAndMap, output_and_last_map
from paring.plugins.registry import TARGETS
from paring.scoring.logits import logits_of
from paring.targets.backend import backend_of
from paring.targets.graphs import ExportOptions, Graph

_TOLERATED_ERROR = 0.1  # the largest error of the logits, as a share of their spread over the samples


def run_teacher(teacher: nn.Module, inputs: Inputs, *, features: bool) -> OutputAndMap:
    """Return the teacher's output, and its last feature map if `features` asks for that."""
    return output_and_last_map(teacher, inputs) if features else (call(teacher, inputs), None)


class _TeacherOutputs(nn.Module):
    """Gives a teacher's logits, and perhaps its last feature map, as a tuple that can be exported."""

    def __init__(self, teacher: nn.Module, features: bool) -> None:
        super().__init__()
        self.teacher = teacher
        self.features = features

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        output, last_map = run_teacher(self.teacher, x, features=self.features)
        return (logits_of(output),) if last_map is None else (logits_of(output), last_map)


class IntegerTeacher:
    """Runs a teacher in int8. The constructor raises a `ParingError` if the int8 model cannot replace the float one.

    The last of `batches` is used to check the int8 model, and the others to calibrate it.
    """

    def __init__(self, teacher: nn.Module, batches: Sequence[Any], *, features: bool) -> None:
        if not isinstance(batches[0], Tensor) or "quant" in recipe_of(teacher):
            raise ParingError("it takes more than one tensor, or is quantized already")
        model = copy_of(teacher)
        example = batches[0][:2]  # the first two samples
        calibration = batches[:-1] or batches  # a single batch serves for both
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=ParingWarning):
            if "fold" not in recipe_of(model):  # the recipe records how a model has been compressed
                fold_bn(model, example_input=example)
            quantize(
                model,
                weight_bits=7,  # with 8 bits, the int8 kernels of some x86 processors saturate
                example_input=example,
                placement="auto",
                activation_grid="auto",
                weight_quantize_type="fixed",
                activation_quantize_type="fixed",
            )
            calibrate(model, calibration, method="relative")
            round_in_turn(model, calibration, rounding=False)  # only corrects the biases for the rounding errors
            # `around` wraps the model just before it is exported. The backend writes the file, and opens it again.
            graph = Graph(model, example, ExportOptions(around=lambda inner: _TeacherOutputs(inner, features)))
            artifact = backend_of(TARGETS["cpu"]).write({"model": graph}, Path(folder))
            self.session = artifact.runners["model"]
        self.shape = example.shape[1:]  # of the samples that the file takes
        with torch.no_grad():
            expected = logits_of(call(teacher, batches[-1])).float()
        logits, _ = self(batches[-1])
        # The error is relative to how far the float logits are from their mean over the samples.
        error = float((logits - expected).norm() / (expected - expected.mean(0)).norm().clamp_min(1e-30))
        if not error <= _TOLERATED_ERROR:  # written with `not`, so that NaN is refused too
            raise ParingError(f"its logits would be {error:.0%} off")

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the last feature map if the file has it."""
        logits, *rest = self.session.predict(x.float()).values()
        return logits, rest[0] if rest else None
