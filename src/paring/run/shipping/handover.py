"""Writing what a colleague needs with the exported model file: a README, a `predict.py`, and a zip of them all.

That script needs only the target, which is the runtime that the file is for. A `ShippedFile` is the summary's
description of the model file. A `Preparation` holds the functions that turn a raw sample into the model's inputs.
"""

import inspect
import json
import pprint
import shlex
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from paring.errors import ParingError, warn
from paring.inference import standalone
from paring.inference.preparations import Preparation
from paring.records.summaries import ShippedFile, Summary, shipped_names
from paring.reports.templating import render
from paring.reports.verdict import HEADINGS, summary_rows
from paring.run.context import RunContext
from paring.system.files import PlainData, replacing, write_text

BUNDLE = "model.zip"
_REQUIREMENTS = "requirements.txt"  # it is only in the zip, since a user's project may have its own
_MOST_DEFLATED_BYTES = 100 * 2**20  # deflating a larger file takes long, and rounded weights hardly shrink


def _cuda_graph_settings(file: ShippedFile) -> PlainData:
    """Return the settings with which `predict.py` replays the timed batch from a CUDA graph, if the file has one.

    A CUDA graph takes only the shapes that it was recorded with, which are the file's `graph_shapes`. If every input
    and output has the batch as its first axis, the settings include the size to which a smaller batch is padded.
    """
    if "graph_shapes" not in file:
        return {}
    settings: PlainData = {"loading": {"timed_shapes": file["graph_shapes"]}}
    # These shapes were taken on a batch of one sample, so a batch axis has the length 1 in them.
    one_sample_shapes = [*file["inputs"].values(), *file["outputs"].values()]
    batch_sizes = {shape[0] for shape in file["graph_shapes"] if shape}
    if all(shape[:1] == [1] for shape in one_sample_shapes) and len(batch_sizes) == 1:
        settings["batch_size"] = batch_sizes.pop()
    return settings


def _script(run: RunContext, file: ShippedFile, preparation: Preparation) -> str:
    """Return the source code of `predict.py`.

    The functions are copied from the target, the `preparation` of the inputs, and the task. The script's `main` calls
    the preparation's last function and the task's last function. The earlier ones are their helpers.
    """
    answer_functions = run.handler.script_for(run.task_settings)
    # The script holds this dict as a literal.
    about = {**run.metadata(), "inputs": list(file["inputs"]), **_cuda_graph_settings(file)}
    about["shapes"] = list(file["inputs"].values())
    graph_functions: Any = ()
    if "graphs" in file:
        about |= run.backend.metadata(run.folder.path / file["name"])  # the task may have added to it
        graph_functions = run.handler.graph_script
    functions: Any = (
        *run.target.script,
        *([standalone.loader_of_graphs] if graph_functions else []),
        *graph_functions,
        *preparation.functions,
        *answer_functions,
        standalone.outputs_of,
        standalone.main,
    )
    return render(
        "paring.run.shipping",
        "predict.py.jinja",
        sources=(textwrap.dedent(inspect.getsource(function)) for function in functions),
        # The round trip through JSON leaves only plain values, which print as Python literals.
        about=pprint.pformat(json.loads(json.dumps(about)), width=110, compact=True, sort_dicts=False),
        file=file,
        preparation=preparation,
        answer_functions=answer_functions,
        graph_functions=graph_functions,
    )


def _text_files(run: RunContext, summary: Summary) -> dict[str, str]:
    """Return the README, `predict.py`, the requirements and the target's documents, by their file names."""
    if not run.target.holds_graph:  # a language model, whose script takes prompts
        preparation = Preparation(argument="PROMPT", description="")
    else:
        preparation = run.handler.preparation(run.data.preprocessing)
    file = summary["file"]
    free_axes = {  # the axes of each input whose size may vary; `%` turns an index such as -1 into the last one
        name: {int(axis) % len(shape) for axis in file.get("axes", {}).get(name, ())}
        for name, shape in file["inputs"].items()
    }
    packages = [*run.target.packages, "numpy", *preparation.packages]
    readme = render(
        "paring.run.shipping",
        "README.md.jinja",
        target=run.target,
        summary=summary,
        file_names=shipped_names(file),
        preparation=preparation,
        install_line=shlex.join(["pip", "install", *packages]),
        free_axes=free_axes,
        headings=HEADINGS,
        rows=summary_rows(summary),
    )
    # Each file is a list of blocks of text. The target may add blocks to these files, or add further files.
    files = {"README.md": [readme], _REQUIREMENTS: ["\n".join(packages)]}
    if "graphs" not in file or run.handler.graph_script:  # a script cannot guess how several graphs work together
        files["predict.py"] = [_script(run, file, preparation)]
    for name, blocks in run.target.documents(summary).items():
        files[name] = [*files.get(name, ()), *blocks]
    return {name: "\n\n".join(blocks).rstrip() + "\n" for name, blocks in files.items()}


def _write_bundle(run: RunContext, file: ShippedFile, texts: Mapping[str, str]) -> None:
    """Write the zip, with the files to ship, any tokenizer and these `texts` at its top level."""
    folder = run.folder.path
    with tempfile.TemporaryDirectory() as scratch:
        shipped = [folder / name for name in shipped_names(file)]
        if shipped[0].is_dir():  # it holds its tokenizer, and may also hold files of the user's
            names = (name for name in run.folder.manifest().owned() if Path(name).parts[0] == file["name"])
            members = {name: folder / name for name in names}
        else:
            run.data.save_beside(Path(scratch))
            members = {path.name: path for path in (*shipped, *Path(scratch).glob("[!.]*"))}
        with replacing(folder / BUNDLE) as stream, ZipFile(stream, "w", ZIP_DEFLATED, compresslevel=1) as bundle:
            for name, text in texts.items():
                bundle.writestr(name, text)
            for name, path in members.items():
                is_large = path.stat().st_size > _MOST_DEFLATED_BYTES
                bundle.write(path, name, ZIP_STORED if is_large else ZIP_DEFLATED)


def _try_to_claim(run: RunContext, name: str) -> bool:
    """Reserve a file's name in the run's folder. If a file of the user's has it, warn and return False."""
    try:
        run.folder.manifest().claim([name], "move it, and export the run again")
    except ParingError as error:
        warn(str(error))
        return False
    return True


def write_handover(run: RunContext, summary: Summary) -> None:
    """Write the documents, `predict.py` and the zip, and name the zip in the summary. No user's file is replaced."""
    texts = _text_files(run, summary)
    for name, text in texts.items():
        if name != _REQUIREMENTS and _try_to_claim(run, name):
            write_text(run.folder.path / name, text)
    if _try_to_claim(run, BUNDLE):
        _write_bundle(run, summary["file"], texts)
        summary["file"]["bundle"] = BUNDLE
