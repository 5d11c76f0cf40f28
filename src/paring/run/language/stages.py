"""A language model's run: in one shot and block by block, or after the methods have acted on the whole model."""

import shutil
import time
from pathlib import Path

import torch

from paring.calibration.scans.block_scanner import BlockScanner
from paring.calibration.scans.tables import weights_hash
from paring.errors import HopelessError
from paring.files import read_mapping, write_json
from paring.graph.blocks import Stack
from paring.graph.calls import without_tf32
from paring.layers.checkpoints import Checkpoint
from paring.records.summaries import History, Summary
from paring.reports.terminal import say
from paring.run.contexts import context_for
from paring.run.job import Job
from paring.run.language.measurement import Scorer, ship_and_measure
from paring.run.language.plans import chosen, work_for
from paring.run.language.shipment import from_blocks, from_slots
from paring.run.language.walk import walk
from paring.run.start import starting_point
from paring.run.storage.folder import RunFolder
from paring.run.stored import compressed_model, unpacked
from paring.targets.transformers.model_folder import packing
from paring.tasks.causal_lm.text_windows import TextWindows


def _require_same_source(job: Job, stack: Stack) -> None:
    record, folder, data = job.record, job.folder, job.data
    source = {"text": data.fingerprint, "model's weights": weights_hash(stack.model), "code": record.code}
    if (
        (resumed := record.config["resume"])
        and (begun := RunFolder(Path(resumed)).blocks).is_dir()
        and not folder.blocks.exists()
    ):
        shutil.copytree(begun, folder.blocks)
    earlier = read_mapping(path) if (path := folder.blocks / "source.json").exists() else source
    for part in source.keys() - ({"code"} if record.config["accept_changes"] else set()):
        if earlier.get(part) != source[part]:
            raise HopelessError(f"the {part} changed since this run started; start a new one")
    write_json(path, source)


@torch.no_grad()
def in_one_shot(job: Job) -> tuple[Summary, History]:
    folder, data, bars = job.folder, job.data, job.bars
    assert isinstance(data, TextWindows)
    config, scorer = job.config, Scorer(job.config, data, bars)
    if config["quant"]["kind"] != "none":
        packing()
    stack, windows = (
        Stack(job.build(True), job.device),
        data.calibration_windows(config["seed"], config["calibration"]["samples"]),
    )
    with without_tf32():
        work = work_for(config, stack, data.windows["val"], context_for(job))
        _require_same_source(job, stack)
        if work.needs_data:
            say(f"Calibration: {len(windows):,} windows of {windows.shape[1]:,} tokens")
        began = time.perf_counter()
        walk(stack, work, windows, folder.blocks, job.scratch, bars)
        seconds, dense = time.perf_counter() - began, scorer.final(stack, "Scoring the dense model")
        summary = ship_and_measure(job, scorer, dense, from_blocks(stack, work, folder.blocks))
    return {**summary, "train_seconds": seconds}, []


@torch.no_grad()
def after_training(job: Job, checkpoint: Checkpoint) -> tuple[Summary, History]:
    data, bars = job.data, job.bars
    assert isinstance(data, TextWindows)
    config, device, dtype = job.config, job.device, next(job.build(False).parameters()).dtype
    model, scorer = compressed_model(job.build, checkpoint).eval(), Scorer(config, data, bars)
    with without_tf32():
        shipment, dense = (
            from_slots(model, config["quant"], dtype),
            Stack(unpacked(job.build, checkpoint["paring"]["dense"]), device),
        )
        dense.dense_bytes = dense.dense_bytes * dtype.itemsize // 4
        finals = scorer.final(dense, "Scoring the dense model"), scorer.final(Stack(model, device), "Scoring")
        summary = ship_and_measure(job, scorer, finals[0], shipment, finals[1])
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    return {**summary, "steps": checkpoint["global_step"], "train_seconds": monitor["seconds"]}, monitor["history"]


def scanner_for(job: Job) -> BlockScanner:
    config, data = job.config, job.data
    assert isinstance(data, TextWindows)
    if config["weights"] or config["start"] or config["baseline"]["epochs"]:
        stack = Stack(starting_point(job)[0], job.device)
    else:
        stack = Stack(job.build(True), job.device)
    names, windows = chosen(stack.model, config["sensitivity"], "sensitivity"), data.windows["val"]
    return BlockScanner(stack, windows[: config["sensitivity"]["samples"]], names, job.scratch)
