"""A language model's run: in one shot and block by block, or after the methods have acted on the whole model."""

import math
import shutil
import time
from pathlib import Path
from typing import Any, cast

import torch

from paring.calibration.scans.block_scanner import BlockScanner
from paring.calibration.scans.tables import weights_hash
from paring.errors import HopelessError
from paring.graph.blocks import Stack
from paring.graph.calls import without_tf32
from paring.layers.checkpoints import Checkpoint
from paring.models.hugging_face import positions_in
from paring.models.language_models import generation_settings
from paring.records.searches import LATE
from paring.records.summaries import History, Summary
from paring.reports.terminal import say
from paring.run.contexts import context_for
from paring.run.job import Job
from paring.run.language.measurement import WindowScorer, figures_in, summary_of
from paring.run.language.plans import chosen, work_for
from paring.run.language.shipment import from_blocks, from_slots
from paring.run.language.walk import walk
from paring.run.start import starting_point
from paring.run.storage.folder import RunFolder
from paring.run.stored import compressed_model, unpacked
from paring.run.trials import RESULT, TrialOrder
from paring.system.files import read_mapping, write_json
from paring.targets.language import LanguageTarget
from paring.targets.llamacpp.architectures import architecture_of, fold_query_scale
from paring.targets.llamacpp.gguf_file import import_gguf
from paring.targets.llamacpp.target import LlamaCppTarget
from paring.targets.transformers.target import FolderTarget
from paring.tasks.causal_lm.generation import greedy_answers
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


def _target_for(job: Job, model: Any) -> LanguageTarget:
    """Take the model apart for the config's target."""
    config, tokenizer, kind = job.config, cast(TextWindows, job.data).tokenizer, cast(Any, FolderTarget)
    if config["target"] == "llamacpp":
        import_gguf()
        fold_query_scale(model)
        kind, embedding, head = LlamaCppTarget, model.get_input_embeddings(), model.get_output_embeddings()
        vars(embedding).pop("left_alone", None)
        vars(head).pop("left_alone", None)
        for layer in model.modules():  # a tied head goes with the embedding, and positions stay: neither is "skipped"
            if getattr(layer, "left_alone", False) or (layer is head and head.weight is embedding.weight):
                vars(layer)["left_alone"] = False
    target: LanguageTarget = kind(
        Stack(model, job.device), tokenizer, generation_settings(config["model"], model), config["quant"]
    )
    return target


@torch.no_grad()
def in_one_shot(job: Job, trial: TrialOrder | None = None) -> Summary | None:
    """Run block by block. A search's `trial` is scored on the validation windows alone, and has no summary."""
    config, folder, data, context = job.config, job.folder, cast(TextWindows, job.data), context_for(job)
    model, windows = job.build(True), data.calibration_windows(config["seed"], config["calibration"]["samples"])
    if config["target"] == "llamacpp":
        architecture_of(model.config)
    answers = greedy_answers(model, data.tokenizer, positions_in(model.config)) if trial is None else {}
    with without_tf32():
        target = _target_for(job, model)
        scorer = WindowScorer(
            job, target, torch.cat([data.windows[s] for s in (("test", "val") if trial is None else ("val",))])
        )
        begun = next((f for f in (folder, RunFolder(Path(config["resume"] or folder.path))) if f.blocks.is_dir()), None)
        context.findings |= {path.stem: read_mapping(path) for path in begun.path.glob("plan_*s.json")} if begun else {}
        began, work = time.perf_counter(), work_for(config, target, data, context)
        _require_same_source(job, target.stack)
        if work.needs_data:
            say(f"Calibration: {len(windows):,} windows of {windows.shape[1]:,} tokens")

        def progress(label: str, done: int, total: int) -> None:
            if time.time() > (trial or {}).get("deadline", math.inf):
                raise HopelessError(LATE)
            job.bars(label, done, total)

        walk(target.stack, work, windows, folder.blocks, job.scratch, progress)
        seconds, dense = time.perf_counter() - began, scorer.final(target.stack, "Scoring the dense model")
        found = scorer.measure(dense, shipment := from_blocks(target, work, folder.blocks), answers=trial is None)
        if found.path.is_file():  # for `paring eval` and `paring predict`
            data.save_beside(folder.path)
        if trial is None:
            return {**summary_of(scorer, found, shipment, answers), "train_seconds": seconds}
    before, after = figures_in(found.sums, job.task().metric.name)
    figures = {"dense": before | found.dense | {"samples": len(found.windows)}, "exported": after | found.exported}
    write_json(
        folder.path / RESULT, {"file": found.path.name, "steps": 0, "train_seconds": seconds, "history": [], **figures}
    )
    return None


@torch.no_grad()
def after_training(job: Job, checkpoint: Checkpoint) -> tuple[Summary, History]:
    data, dtype = cast(TextWindows, job.data), next(job.build(False).parameters()).dtype
    model, dense = compressed_model(job.build, checkpoint).eval(), unpacked(job.build, checkpoint["paring"]["dense"])
    answers = greedy_answers(dense, data.tokenizer, positions_in(dense.config))
    with without_tf32():
        stack = (target := _target_for(job, dense)).stack
        stack.dtype, stack.dense_bytes = dtype, stack.dense_bytes * dtype.itemsize // 4
        scorer, shipment = (
            WindowScorer(job, target, torch.cat([data.windows["test"], data.windows["val"]])),
            from_slots(model, target),
        )
        finals = scorer.final(stack, "Scoring the dense model"), scorer.final(Stack(model, job.device), "Scoring")
        summary = summary_of(scorer, scorer.measure(finals[0], shipment), shipment, answers, finals[1])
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
