"""What the terminal and the README say of a file for a GPU. Nothing here loads torch."""

from paring.plugins.registry import was_run
from paring.records.summaries import Summary


def cuda_call(summary: Summary, name: str) -> list[str]:
    """Return the lines of Python that run `model.pt2` as it is timed. They need torch alone."""
    file = summary["file"]
    program = f"torch.export.load({name!r})"
    lines = []
    if not was_run(summary):
        lines.append("from torch.export.passes import move_to_device_pass")
        program = f"move_to_device_pass({program}, 'cuda')"
    inputs = [f"x{index or ''}" for index in range(len(file["inputs"]))]
    call = f"model({', '.join(inputs)})"
    lines += [f"model = torch.compile({program}.module(), dynamic=False)", "torch.set_grad_enabled(False)"]
    if "graph_shapes" not in file:
        return [*lines, f"y = {call}"]
    for x, shape, dtype in zip(inputs, file["graph_shapes"], file["types"].values(), strict=True):
        lines.append(f"{x} = torch.ones({shape}, dtype=torch.{dtype}, device='cuda')")
    return [
        *lines,
        f"for _ in range(3): {call}",
        "graph = torch.cuda.CUDAGraph()",
        f"with torch.cuda.graph(graph): y = {call}",
        f"graph.replay()  # for each batch, copy it into {' and '.join(inputs)}, replay, and read y",
    ]


def notes_on_timing(summary: Summary) -> list[str]:
    if was_run(summary):
        return ["The dense model is in bfloat16, and was compiled and timed in the same way."]
    return [f"Nothing was timed. The scores are from {summary['file']['measured_in']}."]


def full_speed_section(summary: Summary) -> dict[str, list[str]]:
    """Return the README's section on running the file as it was timed, if a CUDA graph can record it."""
    if "graph_shapes" not in summary["file"]:
        return {}
    lines = "\n".join(f"    {line}" for line in cuda_call(summary, summary["file"]["name"]))
    text = "These lines run the file as it was timed. `predict.py` does the same with each full batch of that shape."
    return {"README.md": ["## At full speed", text, lines]}
