"""Compressing a large model in one shot, with one block at a time in float32."""

import math
import shutil
import time
from pathlib import Path

import torch

from paring.calibration.blockwise.outcomes import BlockOutcomes
from paring.calibration.blockwise.walk import walk
from paring.calibration.scans.tables import weights_hash
from paring.callbacks.blockwise import work_for
from paring.callbacks.context import Context
from paring.errors import HopelessError
from paring.graph.blocks import Stack
from paring.graph.calls import without_tf32
from paring.graph.trees import first_tensor
from paring.records.searches import LATE
from paring.reports.terminal import say
from paring.run.context import RunContext
from paring.run.method_context import context_for
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.files import dense_artifact
from paring.run.storage.folder import RunFolder
from paring.system.files import read_mapping, write_json
from paring.targets.weights.backend import WeightsBackend


def _take_over_blocks(run: RunContext, context: Context) -> None:
    """Take over the finished blocks and the plans of a stopped run, so that they are not computed again.

    They are in this run's folder, or else in the folder that `resume` names.
    """
    stopped = run.folder
    if run.config.resume and not stopped.blocks.is_dir():
        stopped = RunFolder(Path(run.config.resume))
    if not stopped.blocks.is_dir():
        return
    context.findings |= {path.stem: read_mapping(path) for path in stopped.path.glob("plan_*s.json")}
    if stopped is not run.folder:
        shutil.copytree(stopped.blocks, run.folder.blocks)


def _require_same_source(run: RunContext, stack: Stack) -> None:
    """Refuse to go on if the saved blocks came from other weights, text or code.

    Then record the current ones, for the next resume to compare with.
    """
    source = {"text": run.data.fingerprint, "model's weights": weights_hash(stack.model), "code": run.record.code}
    path = run.folder.blocks / "source.json"
    earlier = read_mapping(path) if path.exists() else source
    for part in source:
        if earlier.get(part) != source[part] and not (part == "code" and run.config.accept_changes):
            raise HopelessError(f"the {part} changed since this run started; start a new one")
    write_json(path, source)


@torch.no_grad()
def compress_by_blocks(run: RunContext, deadline: float = math.inf) -> Compressed:
    """Compress the blocks that are still to do. A search's trial stops at its `deadline`."""

    def progress(label: str, done: int, total: int) -> None:
        if time.time() > deadline:
            raise HopelessError(LATE)
        run.bars(label, done, total)

    model = run.build(True)
    context = context_for(run)
    backend = run.backend
    assert isinstance(backend, WeightsBackend)
    compressed = Compressed(run, model, lambda: model)
    with without_tf32():
        # This comes before the long work, since it refuses a model that the target cannot run.
        compressed.dense_file = dense_artifact(run, model)
        _take_over_blocks(run, context)
        began = time.perf_counter()
        work = work_for(run.config, backend, context)
        _require_same_source(run, backend.stack)
        windows = torch.cat(list(map(first_tensor, context.inputs)))
        if work.needs_data:
            say(f"Calibration: {len(windows):,} windows of {windows.shape[1]:,} tokens")
        compressed.outcomes = BlockOutcomes(backend.stack, work, run.folder.blocks)
        walk(compressed.outcomes, windows, run.scratch, progress)
    compressed.train_seconds = time.perf_counter() - began
    return compressed
