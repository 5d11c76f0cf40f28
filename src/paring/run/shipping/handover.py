"""What a colleague needs beside the file: a README, and a `predict.py` that needs only the runtime."""

import inspect
import json
import pprint
import textwrap
from collections.abc import Iterator
from typing import Any

from paring.errors import ParingError, warn
from paring.inference import standalone
from paring.inference.preparations import Preparation
from paring.plugins.target import Target
from paring.records.summaries import ShippedFile, Summary
from paring.reports.verdict import HEADINGS, summary_rows
from paring.run.context import RunContext
from paring.system.files import write_text

_HEAD = '''"""Run the model that lies beside this file. README.md says what to install, and what the inputs are."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
'''


def _describe_ports(summary: Summary) -> Iterator[str]:
    """Yield the README's lines on the file's inputs and outputs."""
    file = summary["file"]
    for name, shape in file["inputs"].items():
        dtype = file.get("types", {}).get(name, "int64")
        axes = {int(axis) % len(shape) for axis in file.get("axes", {}).get(name, ())}
        free = f" The size along axis {' and '.join(map(str, sorted(axes)))} may vary." if axes else ""
        yield f"- The input `{name}` is {dtype}, {shape} for one sample.{free}"
    outputs = file.get("outputs", {})
    for name, shape in outputs.items():
        yield f"- The output `{name}` is {shape} for one sample."
    if "labels" in outputs:
        yield "- Boxes are left, top, right and bottom, in the input's pixels, after NMS. A score of 0 marks no box."
        yield "- Labels count from 0, in the order of `classes` in `predict.py`."
    elif summary.get("classes"):
        yield "- The output has a score for each class, in the order of `classes` in `predict.py`."


def _graph_settings(file: ShippedFile) -> dict[str, Any]:
    """Return what makes `predict.py` fill the batch that was timed, and replay it from a CUDA graph."""
    if "graph_shapes" not in file:
        return {}
    settings: dict[str, Any] = {"loading": {"timed_shapes": file["graph_shapes"]}}
    one_sample = [*file["inputs"].values(), *file["outputs"].values()]
    batch_sizes = {shape[0] for shape in file["graph_shapes"] if shape}
    if all(shape[:1] == [1] for shape in one_sample) and len(batch_sizes) == 1:
        settings["batch_size"] = batch_sizes.pop()
    return settings


def _script(run: RunContext, summary: Summary, preparation: Preparation) -> list[str]:
    """Return the blocks of `predict.py`."""
    answering = run.handler.script_for(run.task_settings)
    file = summary["file"]
    about = {**run.metadata(), "inputs": list(file["inputs"]), **_graph_settings(file)}
    shown = pprint.pformat(json.loads(json.dumps(about)), width=110, compact=True, sort_dicts=False)
    functions: Any = (*run.target.script, *preparation.functions, *answering, standalone.outputs_of, standalone.main)
    prepare = preparation.functions[-1].__name__ if preparation.functions else None
    return [
        _HEAD + preparation.imports,
        *(textwrap.dedent(inspect.getsource(function)) for function in functions),
        f"ABOUT = {shown}\nABOUT['file'] = Path(__file__).with_name({file['name']!r})\n",
        f'if __name__ == "__main__":\n    main(load, {prepare}, {answering[-1].__name__}, ABOUT)\n',
    ]


def _readme(target: Target, summary: Summary, preparation: Preparation) -> list[str]:
    """Return the blocks of `README.md`."""
    opening = f"This model was compressed by Paring, and needs {target.requires} or later."
    if objections := summary.get("objections"):
        opening += f" **It is not worth shipping: {'; '.join(objections)}.**"
    packages = " ".join([*target.packages, "numpy", *preparation.packages])
    table = [HEADINGS, ["---"] * len(HEADINGS), *summary_rows(summary)]
    return [
        f"# {summary['file']['name']}",
        opening,
        f"    pip install {packages}\n    python predict.py {preparation.argument}",
        "## Inputs and outputs",
        "\n".join(_describe_ports(summary)),
        "## Preprocessing",
        preparation.description,
        "## Figures",
        f"They were measured in {summary['file']['measured_in']}, on {summary['test_images']:,} test samples. "
        "Dense is the model before compression, and Exported is this file. `report.html` has the details.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]


def write_handover(run: RunContext, summary: Summary) -> None:
    """Write `predict.py`, the README and the target's documents, except where the user has a file of that name."""
    if run.target.weights_only:
        preparation = Preparation("PROMPT", "The model's own tokenizer is part of it.")
    else:
        preparation = run.handler.preparation(run.data.preprocessing)
    files = {"predict.py": _script(run, summary, preparation), "README.md": _readme(run.target, summary, preparation)}
    for name, blocks in run.target.documents(summary).items():
        files[name] = [*files.get(name, ()), *blocks]
    for name, blocks in files.items():
        try:
            run.folder.manifest().claim([name], "move it, and export the run again")
            write_text(run.folder.path / name, "\n\n".join(blocks).rstrip() + "\n")
        except ParingError as error:
            warn(str(error))
