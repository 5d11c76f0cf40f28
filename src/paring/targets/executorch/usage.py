"""What the terminal and the README say of an ExecuTorch file.

A `Summary` is the record of a finished run. Nothing here loads torch.
"""

from pathlib import Path

from paring.records.summaries import Summary
from paring.reports.templating import render


def python_call(summary: Summary, path: Path) -> list[str]:
    """Return the lines of Python that run the file."""
    inputs = ", ".join(f"x{index or ''}" for index in range(len(summary["file"]["inputs"])))  # x, x1, x2 and so on
    return [
        f"program = executorch.runtime.Runtime.get().load_program({path.name!r})",
        f"program.load_method('forward').execute([{inputs}])",
    ]


def _facts(summary: Summary) -> list[str]:
    """Return sentences on how the runtime runs the file, and on the sizes that the file takes."""
    return render(__package__, "notes.txt.jinja", summary=summary).splitlines()


def notes_on_kernels(summary: Summary) -> list[str]:
    """Return the terminal's notes on how the file runs, and on where it was timed."""
    times = "The times are from this machine's processor. A phone's will differ, and README.md says how to take them."
    return [*_facts(summary), times]


def phone_sections(summary: Summary) -> dict[str, list[str]]:
    """Return the README's sections on the file's limits, and on loading and timing it on Android and iOS."""
    return {"README.md": [render(__package__, "phones.md.jinja", summary=summary, notes=_facts(summary))]}
