"""How a run's `predict.py` opens its file. It gets a copy of one of these functions, so each has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

Run = Callable[[list[Any]], dict[str, Any]]
"""Takes NumPy arrays in the order of the file's inputs, and returns each output by its name."""


def in_onnxruntime(path: Path) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names, outputs = ([port.name for port in side] for side in (session.get_inputs(), session.get_outputs()))
    return lambda inputs: dict(zip(outputs, session.run(None, dict(zip(names, inputs, strict=True))), strict=True))


def in_openvino(path: Path) -> Run:
    import openvino

    model = openvino.compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: {min(port.names, key=len): values for port, values in model(inputs).items()}


def in_torch(path: Path) -> Run:
    import torch
    from torch.export.passes import move_to_device_pass

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = move_to_device_pass(torch.export.load(path), device).module()

    def run(inputs: list[Any]) -> dict[str, Any]:
        with torch.no_grad():
            outputs = model(*(torch.as_tensor(x, device=device) for x in inputs))
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        return {f"output{index or ''}": y.float().cpu().numpy() for index, y in enumerate(outputs)}

    return run


def in_transformers(path: Path) -> Callable[[str], str]:
    import transformers

    generate = transformers.pipeline("text-generation", str(path))
    return lambda prompt: generate(prompt, max_new_tokens=32, do_sample=False, return_full_text=False)[0][
        "generated_text"
    ]


def in_llama_cpp(path: Path) -> Callable[[str], str]:
    import subprocess

    command = [
        "llama-completion",
        "-m",
        str(path),
        "-n",
        "32",
        "--temp",
        "0",
        "-no-cnv",
        "--no-display-prompt",
        "--no-escape",
    ]
    options: dict[str, Any] = {
        "stdin": subprocess.DEVNULL,
        "capture_output": True,
        "encoding": "utf-8",
        "errors": "replace",
    }
    return lambda prompt: str(subprocess.run([*command, "-p", prompt], check=True, **options).stdout).rstrip("\n")
