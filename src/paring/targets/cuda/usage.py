"""What the terminal and the README say of a file for a GPU. Nothing here loads torch."""

from paring.plugins.registry import measured_in_own_runtime
from paring.records.summaries import Summary
from paring.reports.templating import render


def cuda_call(summary: Summary, name: str) -> list[str]:
    """Return the lines of Python that run the file called `name` in the way that it is timed. They need torch alone."""
    file = summary["file"]
    inputs = [f"x{index or ''}" for index in range(len(file["inputs"]))]  # x, x1, x2 and so on
    code = render(
        __package__,
        "call.py.jinja",
        file=file,
        path=repr(name),
        inputs=inputs,
        measured_in_own_runtime=measured_in_own_runtime(summary),
    )
    return code.splitlines()


def notes_on_timing(summary: Summary) -> list[str]:
    """Return the terminal's note on how the file was timed, or on why it was not."""
    if measured_in_own_runtime(summary):  # in the GPU's own runtime, and not in one that stands in for it
        return ["The dense model is in bfloat16, and was compiled and timed in the same way."]
    return [f"Nothing was timed. The scores are from {summary['file']['measured_in']}."]


def full_speed_section(summary: Summary) -> dict[str, list[str]]:
    """Return the README's section on running the file as it was timed, if a CUDA graph can record it.

    The result maps the README's file name to the section's paragraphs.
    """
    if "graph_shapes" not in summary["file"]:  # the shapes of the inputs with which a CUDA graph was recorded
        return {}
    lines = "\n".join(f"    {line}" for line in cuda_call(summary, summary["file"]["name"]))
    text = "These lines run the file as it was timed. `predict.py` does the same with each full batch of that shape."
    return {"README.md": ["## At full speed", text, lines]}
