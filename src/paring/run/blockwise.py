"""Compressing a large model in one shot, with one block at a time in float32.

"In one shot" means that the model is not trained as a whole. Each finished block is saved, so a stopped run can go on.
A block is one of a transformer's repeated layers, and a `Stack` holds the model with its sequence of blocks.
A finding is what a method has worked out and saved on the way, such as its plan of each layer's bits.
"""

import math
import time

import torch

from paring.calibration.blockwise.blocks import blocks_of
from paring.calibration.blockwise.outcomes import BlockOutcomes
from paring.calibration.scans.tables import weights_hash
from paring.calibration.walk import compress_in_turn
from paring.callbacks.blockwise import work_for
from paring.errors import HopelessError
from paring.graph.blocks import Stack
from paring.graph.calls import without_tf32
from paring.graph.trees import first_tensor
from paring.records.searches import TIME_RAN_OUT
from paring.reports.terminal import say
from paring.run.context import RunContext
from paring.run.method_context import context_for
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.files import dense_artifact
from paring.run.storage.folder import PLANS
from paring.system.files import read_mapping, write_json
from paring.targets.weights.backend import WeightsBackend


def _require_same_weights_and_text(run: RunContext, stack: Stack) -> None:
    """Refuse to go on if the saved blocks came from other weights or text.

    Then record the current ones, for the next resume to compare with.
    """
    source = {"text": run.data.fingerprint, "model's weights": weights_hash(stack.model)}
    path = run.folder.blocks / "source.json"
    earlier = read_mapping(path) if path.exists() else source
    for part in source:
        if earlier.get(part) != source[part]:
            raise HopelessError(f"the {part} changed since this run started; start a new one")
    write_json(path, source)


@torch.no_grad()
def compress_by_blocks(run: RunContext, deadline: float = math.inf) -> Compressed:
    """Compress the blocks that are still to do. A search's trial stops when `time.time()` passes `deadline`."""

    def progress(label: str, done: int, total: int) -> None:
        if time.time() > deadline:
            raise HopelessError(TIME_RAN_OUT)  # the time ran out, and resuming would be of no use
        run.bars(label, done, total)

    model = run.build(pretrained=True)
    context = context_for(run)  # gives the methods their calibration data, and keeps their findings
    backend = run.backend
    assert isinstance(backend, WeightsBackend)  # it writes weights alone, for a runtime that has the model's code
    # `model` itself stays dense. The compressed blocks are held in `compressed.outcomes`.
    compressed = Compressed(run, model, load_dense=lambda: model)
    with without_tf32():
        # Export the dense model before the long work, since that refuses a model which the target cannot run.
        compressed.dense_file = dense_artifact(run, model)
        if run.folder.blocks.is_dir():  # the run is being resumed
            # Read back the findings that chose bits or blocks, so that the remaining blocks follow the same choices.
            # `PLANS` is the glob of their files.
            context.findings |= {path.stem: read_mapping(path) for path in run.folder.path.glob(PLANS)}
        began = time.perf_counter()
        work = work_for(run.config, backend, context)  # what the methods are to do to each block
        _require_same_weights_and_text(run, backend.stack)
        windows = torch.cat(list(map(first_tensor, context.inputs)))  # token ids, as [windows, tokens]
        if work.needs_data:
            say(f"Calibration: {len(windows):,} windows of {windows.shape[1]:,} tokens")
        compressed.outcomes = BlockOutcomes(backend.stack, work, run.folder.blocks)
        blocks = blocks_of(compressed.outcomes, windows, run.scratch, progress)  # yields one block at a time
        compress_in_turn(blocks)  # this is the long work, and stores each block's result in `compressed.outcomes`
    compressed.train_seconds = time.perf_counter() - began
    return compressed
