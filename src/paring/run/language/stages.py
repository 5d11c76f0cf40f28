"""A language model's run: in one shot and block by block, or after the methods have acted on the whole model."""

import shutil
import time
from pathlib import Path

import torch

from paring.calibration.scans.block_scanner import BlockScanner
from paring.calibration.scans.tables import weights_hash
from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import HopelessError
from paring.files import read_mapping, write_json
from paring.graph.blocks import Stack
from paring.graph.calls import without_tf32
from paring.layers.checkpoints import Checkpoint
from paring.models.language_models import stored_dtype
from paring.records.summaries import History, Summary
from paring.reports.terminal import Bars, say
from paring.run.assembly import language_model
from paring.run.contexts import context_for
from paring.run.language.measurement import Scorer, ship_and_measure
from paring.run.language.plans import chosen, work_for
from paring.run.language.shipment import from_blocks, from_slots
from paring.run.language.walk import walk
from paring.run.start import starting_point
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.stored import compressed_model, stored_model
from paring.run.training.trainer import main_device
from paring.seeding import seed_everything
from paring.targets.transformers.model_folder import packing
from paring.tasks.causal_lm.text_windows import TextWindows


def _dense_stack(config: Config) -> Stack:
    seed_everything(config["seed"], "model")
    return Stack(language_model(config, download=True), main_device(config["trainer"]))


def _require_same_source(record: Record, folder: RunFolder, data: Data, stack: Stack) -> None:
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
def in_one_shot(record: Record, folder: RunFolder, data: Data, bars: Bars) -> tuple[Summary, History]:
    assert isinstance(data, TextWindows)
    config, scorer = record.config, Scorer(record.config, data, bars)
    if config["quant"]["kind"] != "none":
        packing()
    stack, windows = _dense_stack(config), data.calibration_windows(config["seed"], config["calibration"]["samples"])
    with without_tf32():
        work = work_for(config, stack, data.windows["val"], context_for(config, folder, data, bars))
        _require_same_source(record, folder, data, stack)
        if work.needs_data:
            say(f"Calibration: {len(windows):,} windows of {windows.shape[1]:,} tokens")
        began = time.perf_counter()
        walk(stack, work, windows, folder.blocks, Path(config["cache_dir"]), bars)
        seconds, dense = time.perf_counter() - began, scorer.final(stack, "Scoring the dense model")
        summary = ship_and_measure(record, folder, scorer, dense, from_blocks(stack, work, folder.blocks))
    return {**summary, "train_seconds": seconds}, []


@torch.no_grad()
def after_training(
    record: Record, folder: RunFolder, checkpoint: Checkpoint, data: Data, bars: Bars
) -> tuple[Summary, History]:
    assert isinstance(data, TextWindows)
    config, device, dtype = record.config, main_device(record.config["trainer"]), stored_dtype(record.config["model"])
    model, scorer = compressed_model(config, checkpoint).eval(), Scorer(config, data, bars)
    with without_tf32():
        shipment, dense = (
            from_slots(model, config["quant"], dtype),
            Stack(stored_model(config, checkpoint, "dense"), device),
        )
        dense.dense_bytes = dense.dense_bytes * dtype.itemsize // 4
        finals = scorer.final(dense, "Scoring the dense model"), scorer.final(Stack(model, device), "Scoring")
        summary = ship_and_measure(record, folder, scorer, finals[0], shipment, finals[1])
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    return {**summary, "steps": checkpoint["global_step"], "train_seconds": monitor["seconds"]}, monitor["history"]


def scanner_for(config: Config, data: Data, bars: Bars) -> BlockScanner:
    assert isinstance(data, TextWindows)
    if config["weights"] or config["start"] or config["baseline"]["epochs"]:
        stack = Stack(starting_point(config, data, bars)[0], main_device(config["trainer"]))
    else:
        stack = _dense_stack(config)
    names, windows = chosen(stack.model, config["sensitivity"], "sensitivity"), data.windows["val"]
    return BlockScanner(stack, windows[: config["sensitivity"]["samples"]], names, Path(config["cache_dir"]))
