"""Ranks that torchrun or srun has started. Rank 0 runs the job, and tells the others when there is training to do."""

import importlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from paring.config.schema import Config, world_size
from paring.errors import ParingError, first_line, warn
from paring.run.storage.records import Record

_RECORD_KEY = "order"  # the store's key for the record to train with
_READERS_KEY = "taken"  # the store's key for the number of ranks that have read it
# How long rank 0 waits for the others to read the record. Under srun, the store is gone once rank 0 exits.
_READING_SECONDS = 30


@dataclass
class Launch:
    """Holds this process's place among the ranks that a launcher has started."""

    rank: int
    world: int  # the number of ranks in all
    per_node: int  # the number of ranks on each machine
    announced: bool = False  # whether `announce` has been called

    @cached_property
    def store(self) -> Any:
        """Meet the other ranks, and return the key-value store that they share."""
        from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

        distributed = importlib.import_module("torch.distributed")

        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            slurm = SLURMEnvironment(auto_requeue=False)
            os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
        try:
            store, *_ = next(distributed.rendezvous("env://", self.rank, self.world, timeout=timedelta(minutes=10)))
        except RuntimeError as error:
            raise ParingError(f"the ranks could not meet: {first_line(error)}") from error
        # The prefix changes when torchrun restarts the ranks, so that they do not read the keys of an earlier attempt.
        return distributed.PrefixStore(f"paring{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)

    def announce(self, record: Record | None) -> None:
        """Send the other ranks the `record` to train with, or None to let them exit. Only the first call counts.

        The store is not encrypted, so no credentials are sent. Each rank takes them from its own command line.
        """
        if not self.announced:
            self.announced = True
            self.store.set(_RECORD_KEY, json.dumps(record.stored() if record else None))
            deadline = time.monotonic() + _READING_SECONDS
            # Adding 0 reads the counter.
            while self.store.add(_READERS_KEY, 0) < self.world - 1 and time.monotonic() < deadline:
                time.sleep(0.05)

    def awaited_record(self) -> Record | None:
        """Wait for rank 0, however long its baseline takes. Return its record, or None if there is no training."""
        try:
            while not self.store.check([_RECORD_KEY]):
                time.sleep(0.2)
            stored_record = json.loads(self.store.get(_RECORD_KEY))
            self.store.add(_READERS_KEY, 1)
        except RuntimeError as error:
            raise ParingError("rank 0 has stopped; its message is in its own output") from error
        return None if stored_record is None else Record.from_stored(stored_record)


def find_launch(wanted_ranks: Callable[[], int]) -> Launch | None:
    """Return this process's place under torchrun or srun, or None if it runs alone.

    `wanted_ranks` returns the number of ranks that the config asks for. srun's tasks form one job only if that is the
    number of tasks. If the config asks for one rank, each task is a run of its own.
    """
    env = os.environ
    # torchrun sets the variables in this first test, and srun sets those that begin with SLURM.
    if int(env.get("WORLD_SIZE", 1)) > 1 and "RANK" in env:
        return Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", 1)))
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return None
    asked = wanted_ranks()
    if asked == 1:
        warn(
            f"srun's {tasks} tasks each make a run of their own; for one run, set trainer.num_nodes and trainer.devices"
        )
        return None
    nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
    if asked != tasks or tasks % nodes:
        raise ParingError(
            f"trainer.num_nodes x trainer.devices is {asked}, but srun has {tasks} tasks on {nodes} nodes"
        )
    return Launch(int(env["SLURM_PROCID"]), tasks, tasks // nodes)


def with_ranks(config: Config, launch: Launch | None) -> Config:
    """Return the config with the launcher's numbers of devices and nodes.

    These numbers belong in the config because they affect the result: each rank adds a batch to every step.
    """
    trainer = config.trainer
    if launch is None:
        if trainer.num_nodes > 1:
            raise ParingError(f"trainer.num_nodes={trainer.num_nodes} needs torchrun or srun to start the ranks")
        return config
    asked_devices = world_size(trainer)  # on each machine
    nodes = launch.world // launch.per_node
    is_new_run = not config.resume  # in a new run, the default of 1 gives way to the launcher's number
    devices_fit = asked_devices == launch.per_node or (is_new_run and asked_devices == 1)
    nodes_fit = trainer.num_nodes == nodes or (is_new_run and trainer.num_nodes == 1)
    if not (devices_fit and nodes_fit):
        raise ParingError(
            f"the run has trainer.num_nodes={trainer.num_nodes} and trainer.devices={trainer.devices}, but the "
            f"launcher has started {launch.per_node} ranks on each of {nodes} machines"
        )
    # If the number fits, the config's own value is kept, since it may say which devices to use.
    devices = trainer.devices if asked_devices == launch.per_node else launch.per_node
    return config.changed(trainer=trainer.changed(devices=devices, num_nodes=nodes))
