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


def cuda_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """Record `call` in a CUDA graph, and return a function that replays it and gives its result.

    Each replay reads the same input tensors and overwrites the same result. It skips all of the CPU's work, which
    for a 2:4 product takes longer than the product itself.
    """
    import torch

    for _ in range(3):  # compiling and choosing kernels must be over before the recording
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def in_torch(path: Path, timed_shapes: list[list[int]] | None = None) -> Run:
    """On a GPU, inputs of the `timed_shapes` run as Paring timed them: compiled, and replayed from a CUDA graph.

    Inputs of other shapes run the same kernels one by one, since compiling takes a minute for each shape.
    """
    import torch
    from torch.export.passes import move_to_device_pass

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = move_to_device_pass(torch.export.load(path), device).module()
    recorded_inputs: list[Any] = []
    replay = None

    def replayed(tensors: list[Any]) -> Any:
        nonlocal replay
        if replay is None:
            recorded_inputs.extend(x.clone() for x in tensors)
            compiled = torch.compile(model, dynamic=False)
            replay = cuda_graph(lambda: compiled(*recorded_inputs))
        for recorded, x in zip(recorded_inputs, tensors, strict=True):
            recorded.copy_(x)
        return replay()

    def run(inputs: list[Any]) -> dict[str, Any]:
        tensors = [torch.as_tensor(x, device=device) for x in inputs]
        with torch.no_grad():
            if device == "cuda" and [list(x.shape) for x in tensors] == timed_shapes:
                outputs = replayed(tensors)
            else:
                outputs = model(*tensors)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        return {f"output{index or ''}": y.float().cpu().numpy() for index, y in enumerate(outputs)}

    return run


def in_transformers(path: Path) -> Callable[[str], str]:
    """For a chat model, a prompt is a user's message."""
    import transformers

    generate: Any = transformers.pipeline("text-generation", str(path))

    def answer(prompt: str) -> str:
        given = [{"role": "user", "content": prompt}] if generate.tokenizer.chat_template else prompt
        return str(generate(given, max_new_tokens=32, do_sample=False, return_full_text=False)[0]["generated_text"])

    return answer


def in_llama_cpp(path: Path) -> Callable[[str], str]:
    """llama.cpp takes a prompt for a user's message if the file has a chat template."""
    import subprocess

    command = ["llama-completion", "-m", str(path), "-n", "32", "--temp", "0", "--single-turn", "--jinja"]
    command += ["--no-display-prompt", "--no-escape"]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True}

    def answer(prompt: str) -> str:
        done = subprocess.run([*command, "-p", prompt], check=True, encoding="utf-8", errors="replace", **options)
        return str(done.stdout).rstrip("\n").removesuffix(" [end of text]")

    return answer
