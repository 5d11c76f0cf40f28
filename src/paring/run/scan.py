"""`paring sensitivity`: one table for each kind of damage, written after every layer."""

from contextlib import closing

import torch

from paring.calibration.blockwise.selection import chosen
from paring.calibration.scans.block_scanner import BlockScanner
from paring.calibration.scans.probes import probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.context import Context
from paring.graph.blocks import Stack
from paring.records.scans import Table
from paring.reports.terminal import Bars
from paring.run.context import RunContext
from paring.run.method_context import context_for
from paring.run.shipping.closing import close_scan, tracked
from paring.run.start import opened, show_data, starting_point
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.training.trainer import announce_device, determinism
from paring.run.workload import from_config


def _scanner(run: RunContext, context: Context) -> Scanner:
    config, settings = run.config, run.config.sensitivity
    if not run.task.by_blocks:
        model, batches = starting_point(run)[0].to(run.device), context.validation_batches(settings.samples)
        return Scanner(model, batches, exclude=settings.exclude, memory_mb=settings.memory_mb, task=context.task)
    is_as_published = not (config.weights or config.start or config.baseline.epochs)
    stack = Stack(run.build(True) if is_as_published else starting_point(run)[0], run.device)
    windows = torch.cat([inputs["input_ids"] for inputs, _ in run.data.validation_sample(settings.samples)])
    return BlockScanner(stack, windows, chosen(stack.model, settings, "sensitivity"), run.scratch)


def scan(record: Record, folder: RunFolder) -> None:
    config, settings = record.config, record.config.sensitivity
    torch.set_num_threads(record.threads)
    device = announce_device(config.trainer, record.threads)
    with closing(Bars(enabled=config.trainer.enable_progress_bar)) as bars, determinism(config.trainer):
        run = opened(record, folder, bars, from_config)
        show_data(run)
        with tracked(record, folder.path, device) as tracker:
            context = context_for(run)
            scanner = _scanner(run, context)
            levels = {"nm": range(1, settings.m), "bits": settings.bits}
            kinds = sorted(set(settings.kinds), key=lambda kind: (kind != "unstructured", kind == "bits", kind))
            for kind in kinds:
                name = "sensitivity" if kind == kinds[0] != "bits" else f"sensitivity_{kind}"

                def on_layer(table: Table, done: int, total: int, name: str = name) -> None:
                    context.report(name, table)
                    bars(f"Sensitivity ({table['kind']})", done, total)

                probes = probes_for(kind, levels.get(kind, settings.sparsities), settings.m)
                context.report(name, scanner.scan(probes, earlier=context.findings.get(name), on_layer=on_layer))
            close_scan(folder, tracker)
