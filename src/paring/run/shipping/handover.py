"""What a colleague needs beside the file: a README, and a `predict.py` that needs only the runtime."""

import inspect
import json
import pprint
import warnings
from collections.abc import Mapping
from typing import Any

from paring.data.images import pixels
from paring.errors import ParingError, ParingWarning
from paring.plugins.runtimes import FOLDER_RUNTIME, RUNTIMES
from paring.records.summaries import MODEL_FOLDER, ShippedFile, Summary
from paring.reports.verdict import HEADINGS, cuda_call, summary_rows
from paring.run.shipping import standalone
from paring.run.storage.folder import RunFolder
from paring.system.files import write_text
from paring.targets import standalone as loaders
from paring.tasks import part_of

_HEAD = '''"""Run the model that lies beside this file. README.md says what to install, and what the inputs are."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
'''
_IMAGE_PARTS = (ParingError, pixels.unit_values, pixels.eight_bits, pixels.crop_start, pixels.resized)
_TOKENIZERS = '"tokenizers>=0.20,<1"'  # its 1.0 has another interface for padding and truncation
_RESIZING = {
    "resize": "Stretch it to {}",
    "resize_to_cover": "Scale it, keeping its proportions, until it just covers {}",
    "resize_within_and_pad_with_mean": "Scale it to fit within {}, and pad it evenly with the mean colour",
    "resize_within_and_pad_with_black": "Scale it to fit within {}, and pad it evenly with black",
    "resize_within_and_pad_after_with_mean": "Scale it to fit within {}, and pad its bottom and right with the mean",
}


def _preparation(steps: Mapping[str, Any]) -> tuple[Any, list[str], str, str]:
    """Return the function that prepares an input, the packages that it needs, a sample argument and its description."""
    if "center_crop" in steps:
        mode = next(key for key in _RESIZING if key in steps)
        size, crop = ("{} x {} pixels (height x width)".format(*steps[key]) for key in (mode, "center_crop"))
        half = "down" if "crop_offset" in steps else "to the nearest even number if it ends in .5"
        lines = [
            f"Turn the image upright by its EXIF tag, and convert it to {steps['color'].replace('L', 'grey')}.",
            f"{_RESIZING[mode].format(size)}, with Pillow's {steps['interpolation']} filter.",
            f"Crop {crop} from the centre. The crop's offset is half the margin, rounded {half}.",
            f"Divide by 255, subtract the mean {steps['mean']} and divide by {steps['std']}, channel by channel.",
        ]
        text = "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))
        return standalone.images, ["pillow"], "IMAGE_OR_FOLDER", text
    if "max_length" in steps:
        side = steps.get("padding", "right")
        text = f"Encode the text with `tokenizer.json`, to at most {steps['max_length']} tokens. Pad on the {side}."
        text += f" Put {steps['prompt']!r} before each text." if "prompt" in steps else ""
        return standalone.texts, [_TOKENIZERS], "TEXT", text
    text = "The run was given prepared inputs. Prepare yours in the same way, and save each sample with NumPy."
    return standalone.arrays, [], "SAMPLE.npy", text


def _ports(summary: Summary) -> list[str]:
    file, lines = summary["file"], []
    for name, shape in file["inputs"].items():
        axes = {int(axis) % len(shape) for axis in file.get("axes", {}).get(name, ())}
        free = f" The size along axis {' and '.join(map(str, sorted(axes)))} may vary." if axes else ""
        lines.append(
            f"- The input `{name}` is {file.get('types', {}).get(name, 'int64')}, {shape} for one sample.{free}"
        )
    lines += [f"- The output `{name}` is {shape} for one sample." for name, shape in file.get("outputs", {}).items()]
    if "labels" in file.get("outputs", {}):
        lines.append(
            "- Boxes are left, top, right and bottom, in the input's pixels, after NMS. A score of 0 marks no box."
        )
        lines.append("- Labels count from 0, in the order of `classes` in `predict.py`.")
    elif summary.get("classes"):
        lines.append("- The output has a score for each class, in the order of `classes` in `predict.py`.")
    return lines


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


def write_handover(folder: RunFolder, summary: Summary, metadata: Mapping[str, Any]) -> None:
    """Write each file, unless the user has a file of that name there."""
    name = summary["file"]["name"]
    runtime = FOLDER_RUNTIME if name == MODEL_FOLDER else RUNTIMES[summary["file"]["target"]]
    prepare, packages, argument, steps = _preparation(metadata["preprocessing"])
    own = part_of(metadata.get("task", {}).get("kind", ""), "standalone")
    answering = [part for _, part in inspect.getmembers(own, inspect.isfunction)] if own else [standalone.answer]
    parts = [*(_IMAGE_PARTS if prepare is standalone.images else ()), prepare, *answering]
    if runtime.generates:
        prepare, parts, argument, steps = None, [], "PROMPT", "The model's own tokenizer is part of it."
    about = {"task": {"kind": "classification"}, **metadata, "inputs": list(summary["file"]["inputs"])}
    load = getattr(loaders, runtime.loader)
    if load is loaders.in_torch:
        parts.insert(0, loaders.cuda_graph)
        about |= _graph_settings(summary["file"])
    functions = map(inspect.getsource, [load, *parts, standalone.outputs_of, standalone.main])
    script = [
        _HEAD + ("from PIL import Image, ImageOps\n" if prepare is standalone.images else ""),
        *functions,
        f"ABOUT = {pprint.pformat(json.loads(json.dumps(about)), width=110, compact=True, sort_dicts=False)}\n"
        f"ABOUT['file'] = Path(__file__).with_name({name!r})\n",
        f'if __name__ == "__main__":\n    main({load.__name__}, {prepare and prepare.__name__}, ABOUT)\n',
    ]
    table = [HEADINGS, ["---"] * len(HEADINGS), *summary_rows(summary)]
    objections = "; ".join(summary.get("objections", ()))
    readme = [
        f"# {name}",
        f"This model was compressed by Paring, and needs {runtime.needs} or later."
        + (f" **It is not worth shipping: {objections}.**" if objections else ""),
        f"    pip install {' '.join([*runtime.packages, 'numpy', *packages])}\n    python predict.py {argument}",
        "## Inputs and outputs",
        "\n".join(_ports(summary)),
        "## Preprocessing",
        steps,
        "## Figures",
        f"They were measured in {summary['file']['measured_in']}, on {summary['test_images']:,} test samples. "
        "Dense is the model before compression, and Exported is this file. `report.html` has the details.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    if "graph_shapes" in summary["file"]:
        readme += [
            "## At full speed",
            "These lines run the file as it was timed. `predict.py` does the same with each full batch of that shape.",
            "\n".join(f"    {line}" for line in cuda_call(summary, name)),
        ]
    files = {"predict.py": script, "README.md": readme}
    if name.endswith(".gguf"):
        files["Modelfile"] = [f"FROM ./{name}"]
        readme.insert(3, "With Ollama:\n\n    ollama create paring -f Modelfile && ollama run paring")
    for file, blocks in files.items():
        try:
            folder.manifest().claim([file], "move it, and export the run again")
            write_text(folder.path / file, "\n\n".join(blocks).rstrip() + "\n")
        except ParingError as error:
            warnings.warn(str(error), ParingWarning, stacklevel=1)
