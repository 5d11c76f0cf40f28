"""The file of each block's outcome, from which a run that was killed goes on."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch

from paring.calibration.blockwise.block_fit import Outcome, Work
from paring.errors import ParingError
from paring.formats.coded import Coded, Parts
from paring.formats.groups import IntegerFormat
from paring.system.files import write_bytes

OUTSIDE = "outside"
"""The name of the outcome for the layers outside the blocks."""


def outcome_file(folder: Path, part: int | str) -> Path:
    return folder / f"{part}.safetensors"


def write_outcome(path: Path, outcome: Outcome, dtype: torch.dtype) -> None:
    """Store each result's tensors as NAME/PART, with unrounded weights in `dtype`, and the rest as JSON notes."""
    tensors, grids = {}, {}
    for name, result in outcome.results.items():
        if isinstance(result, Coded):
            parts = {"codes": result.codes, **result.parts}
            form = result.form
            if isinstance(form, IntegerFormat):
                grids[name] = {"bits": form.bits, "group_size": form.group_size, "symmetric": form.symmetric}
        else:
            parts = {"weight": result.to(dtype)}
        for key, part in parts.items():
            tensors[f"{name}/{key}"] = part.detach().cpu().contiguous()
    notes = json.dumps({"grids": grids, "patterns": outcome.patterns})
    write_bytes(path, safetensors.torch.save(tensors, {"notes": notes}))


def read_outcome(folder: Path, part: int | str, work: Work, dtype: torch.dtype) -> Outcome:
    """Read the outcome of a block, or of `OUTSIDE`.

    `work` has the names that the file has. What a file of format 1 does not say follows from it.
    """
    path = outcome_file(folder, part)
    tensors: dict[str, Parts] = defaultdict(dict)
    try:
        with safetensors.safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                name, _, role = key.replace("/steps", "/scales").partition("/")
                tensors[name][role] = file.get_tensor(key).clone()
            notes = json.loads((file.metadata() or {}).get("notes", "{}"))
    except safetensors.SafetensorError as error:
        raise ParingError(f"{path} is damaged; delete it and the later blocks' files to go on") from error
    found = Outcome(patterns=notes.get("patterns", {name: pruning.pattern for name, pruning in work.prunings.items()}))
    grids = notes.get("grids", {})
    for name, parts in sorted(tensors.items()):
        if "weight" in parts:
            found.results[name] = parts["weight"]
            continue
        form = work.roundings[name].form if name in work.roundings else IntegerFormat(**grids[name], dtype=dtype)
        if isinstance(form, IntegerFormat) and name in grids:
            form = replace(form, symmetric=grids[name]["symmetric"])
        found.results[name] = Coded(form, parts.pop("codes"), parts)
    return found


@dataclass
class BlockOutcomes:
    """What a walk has done, and the `folder` that holds its outcomes."""

    work: Work
    folder: Path
