"""What each target can run, as far as training has to simulate it. Nothing here loads torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from paring.errors import ParingError

RuntimeName = Literal["cpu", "openvino", "tensorrt", "cuda", "llamacpp"]
GgmlName = Literal["q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "iq4_nl", "q3_k", "q2_k"]
FormatName = Literal["int", "fp8", GgmlName]


@dataclass(frozen=True)
class Runtime:
    title: str
    fuses: bool
    """A conv adds a shortcut and applies any activation before it rounds. Otherwise it applies only a ReLU, and the
    others are integer operators of their own."""
    zero_points: bool = True
    """Otherwise every tensor is signed int8 around zero, and biases stay float."""
    products_only: bool = False
    """Only matrix products have narrow kernels, and each rounds its own input. All else runs in 16 bits."""
    formats: tuple[str, ...] = ("int",)
    file_name: str = "model.onnx"
    needs: str = "ONNX Runtime 1.19"
    """The earliest release that runs the file."""
    packages: tuple[str, ...] = ("onnxruntime",)
    loader: str = "in_onnxruntime"
    """The function in `targets.standalone` with which `predict.py` opens the file."""
    generates: bool = False
    """The file takes a prompt and gives text."""


RUNTIMES = {
    "cpu": Runtime("ONNX Runtime", fuses=False),
    "openvino": Runtime("OpenVINO", fuses=True, needs="OpenVINO 2025.0", packages=("openvino",), loader="in_openvino"),
    "tensorrt": Runtime("TensorRT", fuses=True, zero_points=False, needs="TensorRT 10"),
    "cuda": Runtime(
        "PyTorch on a GPU",
        fuses=True,
        zero_points=False,
        products_only=True,
        formats=("int", "fp8"),
        file_name="model.pt2",
        needs="the release of PyTorch that wrote it (see summary.json)",
        packages=("torch",),
        loader="in_torch",
    ),
    "llamacpp": Runtime(
        "llama.cpp",
        fuses=False,
        formats=("int", *get_args(GgmlName)),
        file_name="model.gguf",
        needs="a llama.cpp of 2026",
        packages=(),
        loader="in_llama_cpp",
        generates=True,
    ),
}
FOLDER_RUNTIME = Runtime(
    "transformers",
    fuses=False,
    file_name="model",
    needs="transformers 5",
    packages=("torch", "transformers", "compressed-tensors"),
    loader="in_transformers",
    generates=True,
)
"""Where a language model goes under `target=cpu`."""


@dataclass(frozen=True)
class Scheme:
    """The grids that a user asks for."""

    weight_bits: int
    activation_bits: int | None
    overrides: Mapping[Any, Mapping[Any, int | None]]
    activation_grid: str
    group_size: int | None
    symmetric: bool
    format: str = "int"

    def check(self, at: str, runtime: str, weight_type: str, activation_type: str) -> None:
        """Refuse what cannot go together, or what `runtime` cannot run. `at` is the keys' prefix."""
        if self.group_size is not None and (not isinstance(self.group_size, int) or self.group_size < 2):
            raise ParingError(f"{at}group_size={self.group_size!r} must be a whole number of at least 2")
        if (self.group_size or not self.symmetric) and weight_type in ("abs_max", "moving_average_abs_max"):
            raise ParingError(
                f"{at}weight_quantize_type={weight_type} has one symmetric grid for a whole weight, so it cannot go "
                f"with {at}group_size or {at}symmetric=false"
            )
        if self.format not in RUNTIMES[runtime].formats:
            able = " or ".join(f"target={name}" for name, other in RUNTIMES.items() if self.format in other.formats)
            advice = f"it needs {able}" if able else "the formats are int and fp8"
            raise ParingError(f"{RUNTIMES[runtime].title} cannot run {at}format={self.format}; {advice}")
        if RUNTIMES[runtime].zero_points:
            return
        entries = [{"weight_bits": self.weight_bits, "activation_bits": self.activation_bits}, *self.overrides.values()]
        if self.format == "fp8" and any(entry.get("weight_bits", 8) != 8 for entry in entries):
            raise ParingError(f"{at}format=fp8 has 8 bits, so {at}weight_bits cannot be another number")
        refused = {
            "activation_bits other than 8": any(entry.get("activation_bits", 8) != 8 for entry in entries),
            "weight_bits above 8": any((entry.get("weight_bits") or 8) > 8 for entry in entries),
            "activation_grid=asymmetric": self.activation_grid == "asymmetric",
            "activation_quantize_type=abs_max": activation_type == "abs_max",
            "group_size": self.group_size is not None,
            "symmetric=false": not self.symmetric,
        }
        if found := [f"{at}{name}" for name, asked in refused.items() if asked]:
            title = RUNTIMES[runtime].title
            raise ParingError(
                f"{title} takes symmetric 8-bit numbers with fixed scales, so it cannot run {' or '.join(found)}"
            )
