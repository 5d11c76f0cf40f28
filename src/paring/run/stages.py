"""The stages of `paring train`: load, compress, export, verify, report. Ranks other than 0 join only the training.

A `Record` holds a run's config and how it was started. A `Source` is a function that loads its data and model; None
stands for those that the config names. A `Launch` is given if torchrun or srun has started the processes, and a
`TrialOrder`, which holds limits such as a deadline, if the run is one of a search's trials. A "block" is a part of a
language model that is compressed and stored by itself.
"""

import math
import shutil
import tempfile
import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from lightning.pytorch.loggers import Logger

from paring.calibration.walk import compress_in_turn
from paring.config.plugins import goes_by_blocks
from paring.config.validation import import_plugins
from paring.data.batches import Shard
from paring.errors import ParingWarning
from paring.graph.devices import device_name
from paring.layers.checkpoints import (
    InputRecord,
    ParingSection,
    read_checkpoint,
    write_checkpoint,
)
from paring.records.summaries import PICTURES, STAGES
from paring.reports.terminal import Bars, say
from paring.reports.wandb_run import Tracker
from paring.run.blockwise import compress_by_blocks
from paring.run.context import RunContext, backend_for
from paring.run.parts import TrackerLogger, logger_for, logging_to, try_parts
from paring.run.processes.launchers import Launch
from paring.run.processes.process import SIGNALS, quiet_libraries
from paring.run.shipping.closing import close_run, tracking
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.handover import write_handover
from paring.run.shipping.measurement import export_and_measure
from paring.run.start import open_run, require_data_of, show_data
from paring.run.storage.folder import PLANS, RunFolder
from paring.run.storage.records import Record
from paring.run.training.ranks import join_launched_ranks
from paring.run.training.trainer import job_settings
from paring.run.trials import TrialOrder, ship_trial
from paring.run.whole_model import WholeModel, train_stage
from paring.run.workload import Source, from_config
from paring.system.files import write_bytes


def _take_over_progress(stopped: Path, folder: RunFolder) -> None:
    """Copy what a stopped run has stored into `folder`. `stopped` is that run's checkpoint, or else its folder."""
    if stopped.is_file():
        write_checkpoint(read_checkpoint(stopped), folder.checkpoint)
    elif RunFolder(stopped).blocks.is_dir():
        for plan in stopped.glob(PLANS):  # the files that say what the methods have planned for each layer
            folder.manifest().claim([plan.name])  # this refuses to overwrite a file of the user's
            write_bytes(folder.path / plan.name, plan.read_bytes())
        shutil.copytree(RunFolder(stopped).blocks, folder.blocks)


def _compress(
    run: RunContext, logger: Logger, section: ParingSection, launch: Launch | None, trial: TrialOrder | None
) -> Compressed:
    """Compress the model, either block by block or as a whole, and return it.

    `section` is Paring's part of `last.ckpt`. It is empty if the run has no checkpoint.
    """
    if not section and goes_by_blocks(run.config):
        return compress_by_blocks(run, (trial or {}).get("deadline", math.inf))
    whole = WholeModel(run, logger, launch, trial, section)
    compress_in_turn([whole])  # the whole model is the only block; a result that is stored already is just read back
    return whole.compressed


def require_same_data(record: Record, folder: RunFolder, source: Source | None) -> None:
    """Refuse data that differs from what the finished run in `folder` had.

    The summary is consulted first, since the checkpoint may have been deleted to save space.
    """
    summary = folder.read_summary()
    if "identity" in summary:
        inputs = InputRecord(
            fingerprint=summary["identity"]["data"],
            preprocessing=summary["preprocessing"],
            classes=summary.get("classes", []),
        )
        section = ParingSection(input=inputs, run=summary)
    elif folder.checkpoint.exists():
        section = read_checkpoint(folder.checkpoint)["paring"]
    else:
        return
    source = source or from_config
    require_data_of(section, source(record.config, Bars(enabled=False), section["input"]).data)


def _ship(compressed: Compressed, logger: Logger, tracker: Tracker, notes: list[str]) -> None:
    """Export and measure the model, then write its README and the report. `notes` are the run's warnings."""
    run = compressed.run
    summary = export_and_measure(compressed)
    SIGNALS.check()  # stop here if a signal such as Ctrl-C has come
    if run.config.logger.kind != "wandb":  # W&B gets these figures from `close_run`
        figures = {f"{stage}/{name}": float(value) for stage in STAGES for name, value in summary[stage].items()}
        logger.log_metrics(figures, summary["steps"])
    write_handover(run, summary)
    close_run(run.folder, {**summary, "warnings": notes}, compressed.history, tracker)
    run.folder.remove_blocks()  # the blocks that were stored along the way


def train(
    record: Record, folder: RunFolder, source: Source | None, launch: Launch | None, trial: TrialOrder | None
) -> None:
    """Run every stage. A search's `trial` stops once its files are written, since the search scores and logs them."""
    if trial is not None and record.config.logger.kind == "wandb":
        record = replace(record, config=record.config.changed(logger={"kind": "none"}))
    config = record.config
    if config.resume and not folder.has_progress:
        _take_over_progress(Path(config.resume), folder)
    section = read_checkpoint(folder.checkpoint)["paring"] if folder.checkpoint.exists() else {}
    # `bars` are the progress bars, and `notes` collects Paring's warnings.
    with job_settings(record) as bars, quiet_libraries() as notes:
        backend = backend_for(config)
        backend.require_runtime()
        # This is a sentence on what this machine cannot measure, if anything. A search says it once for all trials.
        limitation = backend.limitation() if trial is None else None
        if limitation:
            say(limitation)
        try_parts(config)  # this builds the methods, the optimizer and the callbacks, so that a mistake shows early
        run = open_run(record, folder, bars, source or from_config, section)  # loads the data
        show_data(run)
        # Some metrics come with a picture, such as a segmenter's masks. Its file name is reserved before the work.
        if picture := PICTURES.get(run.scorer().metric.name):
            picture_file, _caption = picture
            folder.manifest().claim([picture_file], "move it, or set hydra.run.dir")
        with tracking(record, folder.path, device_name(run.device)) as tracker:  # the W&B run, if there is one
            logger = logger_for(config, folder.path, tracker)
            with logging_to(logger, record.stored()["config"]):
                compressed = _compress(run, logger, section, launch, trial)
                if trial is None:
                    _ship(compressed, logger, tracker, notes)
                else:
                    ship_trial(compressed, notes)


def train_as_other_rank(record: Record, folder: RunFolder, group: AbstractContextManager[Shard]) -> None:
    """Train as a rank other than 0, with no bars, warnings or logs.

    Entering `group` joins the distributed process group, and gives this rank's `Shard` of the data.
    """
    SIGNALS.deferred = True  # rank 0 decides when to stop
    warnings.simplefilter("ignore", ParingWarning)
    with group as shard:
        run = open_run(record, folder, Bars(enabled=False), from_config, read_checkpoint(folder.checkpoint)["paring"])
        train_stage(run, TrackerLogger(Tracker()), shard)  # a tracker that was never started logs nothing


def train_as_launched_rank(launch: Launch, record: Record) -> None:
    """Train as a rank other than 0 under torchrun or srun.

    Rank 0 sends its checkpoint, so this rank works in a temporary folder and needs no access to rank 0's files.
    """
    import_plugins(record.config.plugins)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        train_as_other_rank(record, folder, join_launched_ranks(launch, record, folder.checkpoint))
