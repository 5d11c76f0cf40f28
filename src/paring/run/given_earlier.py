"""Going on with a folder in which `paring.compress` knew the model by a digest of its code, as `41f9f9e` did.

That digest cannot be taken again. The model is compared with the folder's dense weights and with its file instead.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paring.data.batches import Data
from paring.errors import ParingError
from paring.graph.axes import of_size
from paring.layers.checkpoints import packed, read_checkpoint
from paring.models.hugging_face import positions_in
from paring.run.storage.folder import RunFolder
from paring.run.stored import compressed_model
from paring.run.workload import Builder
from paring.system.files import read_mapping
from paring.targets.agreement import export_error
from paring.targets.choice import TARGETS
from paring.tasks.causal_lm.generation import greedy_answers
from paring.tasks.causal_lm.text_windows import TextWindows


@dataclass
class CallOfFormat1:
    """`files` are the digests that the folder's record holds. That of the code stays in it, as the folder's mark."""

    path: Path
    files: dict[str, str]

    @classmethod
    def left_in(cls, path: Path) -> "CallOfFormat1 | None":
        for file in (path / "search.json", path / "steps" / "1" / "run.json", path / "run.json"):
            if file.is_file():
                stored = read_mapping(file)
                files = stored.get("record", stored).get("files", {})
                return cls(path, files) if "model" in files else None
        return None

    def require_same_model(self, build: Builder, data: Data) -> None:
        for name in ("", "best", "steps/1", "trials/dense"):
            if not _is_of_model(RunFolder(self.path / name), build, data):
                raise ParingError(
                    f"{self.path} holds a run of a model that computes otherwise, or one that can no longer be "
                    "compared with this model. It will not be overwritten; choose another `out`"
                )


def _is_of_model(folder: RunFolder, build: Builder, data: Data) -> bool:
    summary: dict[str, Any] = read_mapping(folder.summary) if folder.summary.exists() else {}
    if summary and isinstance(data, TextWindows):
        model = build(True)
        answers = greedy_answers(model, data.tokenizer, positions_in(model.config))
        return bool(answers) and answers == {entry["prompt"]: entry["dense"] for entry in summary.get("answers", ())}
    if not folder.checkpoint.exists():
        return not summary
    checkpoint = read_checkpoint(folder.checkpoint)
    ours, stored = packed(build(True).float())["state"], checkpoint["paring"]["dense"]["state"]
    if ours.keys() != stored.keys() or not all(ours[key].equal(stored[key]) for key in ours):
        return False
    if not summary or "suppression" in checkpoint["paring"]["input"].get("task", {}):
        return True
    model, target = compressed_model(build, checkpoint).eval(), TARGETS[summary["file"]["target"]]
    file = target.open(folder.path / target.supports.file_name)
    sample = of_size(model, data.typical, 1) if file.one_at_a_time else data.typical
    error, explained = export_error(model, file, [sample], half=target.supports.products_only)
    return error <= explained
