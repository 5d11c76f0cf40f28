"""One Lightning fit, for the baseline or the compression stage, from its start or from a checkpoint."""

import os
import re
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy

from paring.callbacks.lengths import steps_per_epoch
from paring.callbacks.reseeding import Reseeding
from paring.config.schema import TrainerConfig, world_size
from paring.data.batches import WHOLE, Data, Loader, Shard
from paring.errors import ParingError
from paring.graph.devices import device_name, main_device
from paring.graph.inputs import Batch
from paring.reports.terminal import Bars, say
from paring.run.processes.process import SIGNALS
from paring.run.storage.records import Record
from paring.run.training.module import TrainingModule, set_training_mode
from paring.run.training.saver import AtomicCheckpointIO


class _OwnProcesses(LightningEnvironment):
    """Keeps Lightning from starting ranks and from requeueing, even under Slurm, since Paring does both."""

    creates_processes_externally = True

    def __init__(self, rank: int, node: int = 0) -> None:
        """Take the process's `rank` within its machine, and the number of that machine as `node`."""
        super().__init__()
        self.rank = rank
        self.node = node

    def local_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return self.node


@contextmanager
def job_settings(record: Record) -> Iterator[Bars]:
    """Set torch up for a whole job, say what the job runs on, and yield its progress bars.

    Lightning would apply `trainer.deterministic` only once a Trainer is built.
    """
    settings = record.config.trainer
    torch.set_num_threads(record.threads)
    rank_count = world_size(settings) * settings.num_nodes
    ranks_text = f", {rank_count} ranks" if rank_count > 1 else ""
    say(f"Device: {device_name(main_device(settings))}{ranks_text}; CPU threads: {record.threads}")
    cudnn = torch.backends.cudnn
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_benchmark = cudnn.benchmark
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with such a setting
        torch.use_deterministic_algorithms(True, warn_only=settings.deterministic == "warn")
        cudnn.benchmark = False
    bars = Bars(enabled=settings.enable_progress_bar)
    try:
        yield bars
    finally:
        bars.close()
        if settings.deterministic:
            torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        cudnn.benchmark = was_benchmark


def fit(
    module: TrainingModule,
    data: Data,
    settings: TrainerConfig,
    callbacks: Sequence[Callback],
    *,
    seed: int,
    checkpoint: Path | None,
    shard: Shard = WHOLE,
    logger: Logger | None = None,
    root: Path | None = None,
) -> None:
    """Train `module`, with `settings` as the arguments of Lightning's Trainer.

    When it goes on from a `checkpoint`, the next batch is worked out from the global step, so no loader state is saved.
    `shard` says which rank this process is, and in `world` how many ranks there are.
    `root` is the folder for files that Lightning writes by default. Without one, a temporary folder is used.
    """
    arguments = settings.changed(
        accelerator=main_device(settings).type,
        strategy=DDPStrategy(find_unused_parameters=True) if shard.world > 1 else "auto",
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        num_nodes=shard.nodes,
    )

    def training_batches() -> Iterator[Batch]:
        """Return the batches that are left of the present epoch. It is only called once `trainer` is built below."""
        epoch, step = divmod(trainer.global_step, steps_per_epoch(trainer))
        start_batch = step * trainer.accumulate_grad_batches
        # Some data runs the dense model to get its targets, and does so in the training's precision.
        data.precision = trainer.precision_plugin.forward_context
        if module.device.type == "cpu":
            return data.training(seed, epoch, start_batch, shard)
        return data.training_on(module.device, seed, epoch, start_batch, shard)

    # A `Loader` takes the number of batches, and a function that gives them anew for each epoch.
    training_loader = Loader(data.batch_count("train", shard.world), training_batches)
    # A rank that runs out of validation batches gets padding, whose targets `ignored` makes count for nothing.
    validation_loader = Loader(
        data.batch_count("val", shard.world), lambda: data.sharded_evaluation("val", shard, module.task.ignored)
    )
    scratch = tempfile.TemporaryDirectory()  # under Slurm, Lightning would resume from any hpc_ckpt file in its root
    try:
        trainer = Trainer(
            default_root_dir=root or scratch.name,
            **arguments,
            callbacks=[Reseeding(seed), *callbacks],
            plugins=[
                AtomicCheckpointIO(),
                _OwnProcesses(shard.rank % shard.per_node, node=shard.rank // shard.per_node),
            ],
            logger=logger or False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        module.train()
        set_training_mode(module.model, module.task)
        trainer.fit(module, training_loader, validation_loader, ckpt_path=checkpoint)
    except MisconfigurationException as error:
        raise ParingError(f"trainer: {error}") from error
    except (RuntimeError, ValueError) as error:
        # An error raised in Lightning's callbacks or connectors, or in a scheduler, is shown without a traceback.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        # In the pattern, each dot stands for the separator in a path, which is a slash or a backslash.
        if not re.search(r"lightning.pytorch.(callbacks|trainer.connectors)|optim.lr_scheduler", origin):
            raise
        raise ParingError(f"a callback or the scheduler has stopped the training: {error}") from error
    finally:
        data.stop_feeding()  # releases the worker processes and the device memory that supplied the batches
        scratch.cleanup()
        # During training, signals were deferred until a checkpoint could be saved. Now they act at once again, unless
        # one is still pending. `SIGNALS.check` raises that one.
        SIGNALS.deferred = bool(SIGNALS.pending)
    SIGNALS.check()
