"""How a run's `predict.py` opens its file. These functions are copied into it, so each has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def cuda_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """Record `call` in a CUDA graph, and return a function that replays it and gives its result.

    Each replay reads the same input tensors and overwrites the same result. It skips all of the CPU's work, which
    for a matrix product with 2:4 sparsity takes longer than the product itself.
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


def load(path: Path, timed_shapes: list[list[int]] | None = None) -> Callable[[list[Any]], dict[str, Any]]:
    """Open the file, and return a function from a list of inputs to the outputs by name.

    On a GPU, inputs of the `timed_shapes` run as Paring timed them: compiled, and replayed from a CUDA graph.
    Inputs of other shapes run the same kernels one by one, since compiling takes a minute for each shape.
    """
    import torch
    from torch.export.passes import move_to_device_pass

    # The file asserts its tensors' device, and to the compiler "cuda" is another device than "cuda:0".
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    model = move_to_device_pass(torch.export.load(path), device).module()
    recorded_inputs: list[Any] = []
    replay = None

    def replayed(tensors: list[Any]) -> Any:
        # The first call records the graph. Every call copies its inputs into the tensors that the graph reads.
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
            if device != "cpu" and [list(x.shape) for x in tensors] == timed_shapes:
                outputs = replayed(tensors)
            else:
                outputs = model(*tensors)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        # The names are "output", "output1", "output2" and so on.
        return {f"output{index or ''}": y.float().cpu().numpy() for index, y in enumerate(outputs)}

    return run
