"""The file of each block's outcome, from which a run that was killed goes on."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from paring.calibration.blockwise.block_fit import Outcome, Work
from paring.errors import ParingError
from paring.formats.coded import Coded
from paring.formats.groups import IntegerFormat
from paring.system.files import write_bytes

OUTSIDE = "outside"
"""The name of the outcome for the layers outside the blocks."""


def outcome_file(folder: Path, part: int | str) -> Path:
    return folder / f"{part}.safetensors"


def write_outcome(path: Path, outcome: Outcome, dtype: torch.dtype) -> None:
    tensors, grids = dict[str, Tensor](), {}
    for name, result in outcome.results.items():
        parts = {"codes": result.codes, **result.parts} if isinstance(result, Coded) else {"weight": result.to(dtype)}
        tensors |= {f"{name}/{key}": part.detach().cpu().contiguous() for key, part in parts.items()}
        if isinstance(result, Coded) and isinstance(form := result.form, IntegerFormat):
            grids[name] = {"bits": form.bits, "group_size": form.group_size, "symmetric": form.symmetric}
    write_bytes(
        path, safetensors.torch.save(tensors, {"notes": json.dumps({"grids": grids, "patterns": outcome.patterns})})
    )


def read_outcome(folder: Path, part: int | str, work: Work, dtype: torch.dtype) -> Outcome:
    """`work` has the names that the file has. What a file of format 1 does not say follows from it."""
    try:
        with safetensors.safe_open(path := outcome_file(folder, part), "pt") as file:
            tensors = {key.replace("/steps", "/scales"): file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            notes = json.loads((file.metadata() or {}).get("notes", "{}"))
    except safetensors.SafetensorError as error:
        raise ParingError(f"{path} is damaged; delete it and the later blocks' files to go on") from error
    found = Outcome(patterns=notes.get("patterns", {name: pruning.pattern for name, pruning in work.prunings.items()}))
    for name in sorted({key.partition("/")[0] for key in tensors}):
        parts = {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}/")}
        if "weight" in parts:
            found.results[name] = parts["weight"]
        else:
            form = (
                work.roundings[name].form
                if name in work.roundings
                else IntegerFormat(**notes["grids"][name], dtype=dtype)
            )
            if isinstance(form, IntegerFormat) and name in notes.get("grids", {}):
                form = replace(form, symmetric=notes["grids"][name]["symmetric"])
            found.results[name] = Coded(form, parts.pop("codes"), parts)
    return found


@dataclass
class BlockOutcomes:
    """What a walk has done, and the `folder` that holds its outcomes."""

    work: Work
    folder: Path
