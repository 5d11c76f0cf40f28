"""Storing each block's outcome in a file, so that a killed run can resume.

A language model is compressed one block at a time. A block's outcome is its new weights and their sparsity patterns.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch

from paring import migrations
from paring.calibration.blockwise.work import Outcome, Work
from paring.errors import ParingError
from paring.formats.coded import Coded, Parts
from paring.formats.groups import IntegerFormat
from paring.graph.blocks import Stack
from paring.system.files import write_bytes

OUTSIDE = "outside"
"""The name of the outcome for the layers outside the blocks."""


@dataclass
class BlockOutcomes:
    """Writes and reads the outcomes in `folder`. The argument `part` is a block's number, or `OUTSIDE`.

    `stack` is the model, taken apart into its blocks, and `work` says how each layer is pruned and rounded.
    """

    stack: Stack
    work: Work
    folder: Path

    def file(self, part: int | str) -> Path:
        return self.folder / f"{part}.safetensors"

    def write(self, part: int | str, outcome: Outcome) -> None:
        """Store an outcome. Each tensor's key is `NAME/ROLE`, where the role is `weight`, `codes`, `scales` and so on.

        A weight that is not rounded is stored in the model's dtype. The sparsity patterns go into the file's metadata,
        as JSON notes, and so do the "grids", which are the settings of each weight's integer format.
        """
        tensors = {}
        grids = {}
        for name, result in outcome.results.items():
            if isinstance(result, Coded):  # a rounded weight, as its format stores it
                by_role = {"codes": result.codes, **result.parts}
                form = result.form
                if isinstance(form, IntegerFormat):
                    grids[name] = {"bits": form.bits, "group_size": form.group_size, "symmetric": form.symmetric}
            else:
                by_role = {"weight": result.to(self.stack.dtype)}
            for role, tensor in by_role.items():
                tensors[f"{name}/{role}"] = tensor.detach().cpu().contiguous()
        notes = json.dumps({"grids": grids, "patterns": outcome.patterns})
        write_bytes(self.file(part), safetensors.torch.save(tensors, {"notes": notes}))

    def read(self, part: int | str) -> Outcome:
        """Read an outcome. Formats and patterns that the file's notes do not state are taken from `self.work`."""
        path = self.file(part)
        # A block's file names its layers relative to the block, and `within` names them so in the work too.
        work = self.work.within(self.stack.prefix(part)) if isinstance(part, int) else self.work
        tensors: dict[str, Parts] = defaultdict(dict)
        try:
            with safetensors.safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    name, _, role = key.partition("/")
                    # An earlier release may have stored the role under another name.
                    tensors[name][migrations.role_in_outcome(role)] = file.get_tensor(key).clone()
                notes = json.loads((file.metadata() or {}).get("notes", "{}"))
        except safetensors.SafetensorError as error:
            raise ParingError(f"{path} is damaged; delete it and the later blocks' files to go on") from error
        outcome = Outcome(patterns=notes.get("patterns", work.patterns))
        grids = notes.get("grids", {})
        for name, by_role in sorted(tensors.items()):
            if "weight" in by_role:
                outcome.results[name] = by_role["weight"]
                continue
            if name in work.roundings:  # take the planned format, with any settings that the file states
                form = replace(work.roundings[name].form, **grids.get(name, {}))  # type: ignore[type-var]
            else:  # a method's callback has rounded it, so only the file knows its format
                form = IntegerFormat(**grids[name], dtype=self.stack.dtype)
            outcome.results[name] = Coded(form, by_role.pop("codes"), by_role)
        return outcome
