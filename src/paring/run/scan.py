"""`paring sensitivity`: compressing one layer at a time, and measuring how much the model loses.

Each kind of compression, such as unstructured pruning or fewer bits, gets a table of those losses by layer and level. A
level says how far the layer is compressed: it is a sparsity, the N of an N:M pattern, or a number of bits.
"""

from functools import partial

import torch

from paring.calibration.blockwise.selection import chosen
from paring.calibration.scans.block_scanner import BlockScanner
from paring.calibration.scans.probes import probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.context import Context
from paring.graph.blocks import Stack
from paring.graph.devices import device_name
from paring.records.scans import Table
from paring.run.context import RunContext
from paring.run.method_context import context_for
from paring.run.shipping.closing import close_scan, tracking
from paring.run.start import open_run, show_data, starting_point
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.training.trainer import job_settings
from paring.run.workload import from_config


def _scanner(run: RunContext, context: Context) -> Scanner:
    """Return a scanner of the run's starting model. A language model gets one that works block by block."""
    config = run.config
    settings = config.sensitivity
    if not run.task.by_blocks:  # any model but a language model
        # `starting_point` returns the model that a run would compress, and then its stored dense baseline.
        model = starting_point(run)[0].to(run.device)
        batches = context.validation_batches(settings.samples)
        return Scanner(model, batches, exclude=settings.exclude, memory_mb=settings.memory_mb, task=context.task)
    # The pretrained model is used directly, unless other weights, an earlier run or a training take its place.
    is_as_published = not (config.weights or config.start or config.baseline.epochs)
    # A `Stack` holds the model with its sequence of transformer blocks.
    stack = Stack(run.build(pretrained=True) if is_as_published else starting_point(run)[0], run.device)
    windows = torch.cat([inputs["input_ids"] for inputs, _ in run.data.validation_sample(settings.samples)])
    # `chosen` returns the names of the layers that the settings do not exclude.
    return BlockScanner(stack, windows, chosen(stack.model, settings, "sensitivity"), run.scratch)


def _write_tables(run: RunContext) -> None:
    """Scan with each kind of compression. A table is saved after every layer, and an unfinished one is continued."""
    settings = run.config.sensitivity
    context = context_for(run)
    scanner = _scanner(run, context)

    def save_table(name: str, table: Table, done: int, total: int) -> None:
        context.report(name, table)  # this writes NAME.json
        run.bars(f"Sensitivity ({table['kind']})", done, total)

    levels = {"nm": range(1, settings.m), "bits": settings.bits}  # the other kinds' levels are sparsities
    # Unstructured pruning comes first, then the other kinds of pruning by name, and quantization last.
    # In the sort key, False comes before True.
    kinds = sorted(set(settings.kinds), key=lambda kind: (kind != "unstructured", kind == "bits", kind))
    for kind in kinds:
        # The first pruning table is `sensitivity.json`. The names of the others include their kind.
        is_first_pruning = kind == kinds[0] and kind != "bits"
        name = "sensitivity" if is_first_pruning else f"sensitivity_{kind}"
        # A probe compresses a layer to one level. `settings.m` is the M of an N:M pattern.
        probes = probes_for(kind, levels.get(kind, settings.sparsities), settings.m)
        table = scanner.scan(probes, earlier=context.findings.get(name), on_layer=partial(save_table, name))
        context.report(name, table)


def scan(record: Record, folder: RunFolder) -> None:
    """Measure each layer's sensitivity, and write the tables and their report into `folder`."""
    with job_settings(record) as bars:  # sets torch up for the job, and yields its progress bars
        run = open_run(record, folder, bars, from_config)  # loads the config's data and task into a `RunContext`
        show_data(run)
        with tracking(record, folder.path, device_name(run.device)) as tracker:  # the W&B run, if there is one
            _write_tables(run)
            close_scan(folder, tracker)
