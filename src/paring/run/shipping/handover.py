"""What a colleague needs beside the file: a README, and a `predict.py` that needs only the runtime."""

import inspect
import json
import pprint
import textwrap
from typing import Any

from paring.errors import ParingError, warn
from paring.inference import standalone
from paring.inference.preparations import Preparation
from paring.plugins.target import Target
from paring.records.summaries import ShippedFile, Summary
from paring.reports.templating import render
from paring.reports.verdict import HEADINGS, summary_rows
from paring.run.context import RunContext
from paring.system.files import PlainData, write_text

_HEAD = '''"""Run the model that lies beside this file. README.md says what to install, and what the inputs are."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
'''


def _graph_settings(file: ShippedFile) -> PlainData:
    """Return the settings with which `predict.py` replays the timed batch from a CUDA graph, if the file has one.

    If every input and output has the batch as its first axis, they include the size to which a batch is filled.
    """
    if "graph_shapes" not in file:
        return {}
    settings: PlainData = {"loading": {"timed_shapes": file["graph_shapes"]}}
    one_sample = [*file["inputs"].values(), *file["outputs"].values()]
    batch_sizes = {shape[0] for shape in file["graph_shapes"] if shape}
    if all(shape[:1] == [1] for shape in one_sample) and len(batch_sizes) == 1:
        settings["batch_size"] = batch_sizes.pop()
    return settings


def _script(run: RunContext, summary: Summary, preparation: Preparation) -> list[str]:
    """Return the blocks of source code that make up `predict.py`.

    The functions are copied from the target, the `preparation` of the inputs, and the task. Of the last two, the last
    function is the one that the script's `main` calls.
    """
    answer_functions = run.handler.script_for(run.task_settings)
    file = summary["file"]
    about = {**run.metadata(), "inputs": list(file["inputs"]), **_graph_settings(file)}
    about_source = pprint.pformat(json.loads(json.dumps(about)), width=110, compact=True, sort_dicts=False)
    functions: Any = (
        *run.target.script,
        *preparation.functions,
        *answer_functions,
        standalone.outputs_of,
        standalone.main,
    )
    prepare_name = preparation.functions[-1].__name__ if preparation.functions else None
    return [
        _HEAD + preparation.imports,
        *(textwrap.dedent(inspect.getsource(function)) for function in functions),
        f"ABOUT = {about_source}\nABOUT['file'] = Path(__file__).with_name({file['name']!r})\n",
        f'if __name__ == "__main__":\n    main(load, {prepare_name}, {answer_functions[-1].__name__}, ABOUT)\n',
    ]


def _readme(target: Target, summary: Summary, preparation: Preparation) -> str:
    file = summary["file"]
    free_axes = {
        name: {int(axis) % len(shape) for axis in file.get("axes", {}).get(name, ())}
        for name, shape in file["inputs"].items()
    }
    return render(
        "paring.run.shipping",
        "README.md.jinja",
        target=target,
        summary=summary,
        preparation=preparation,
        packages=[*target.packages, "numpy", *preparation.packages],
        free_axes=free_axes,
        headings=HEADINGS,
        rows=summary_rows(summary),
    )


def write_handover(run: RunContext, summary: Summary) -> None:
    """Write `predict.py`, the README and the target's documents, except where the user has a file of that name."""
    if run.target.weights_only:
        preparation = Preparation("PROMPT", "The model's own tokenizer is part of it.")
    else:
        preparation = run.handler.preparation(run.data.preprocessing)
    files = {"predict.py": _script(run, summary, preparation), "README.md": [_readme(run.target, summary, preparation)]}
    for name, blocks in run.target.documents(summary).items():
        files[name] = [*files.get(name, ()), *blocks]
    for name, blocks in files.items():
        try:
            run.folder.manifest().claim([name], "move it, and export the run again")
            write_text(run.folder.path / name, "\n\n".join(blocks).rstrip() + "\n")
        except ParingError as error:
            warn(str(error))
