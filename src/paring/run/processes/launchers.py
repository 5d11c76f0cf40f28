"""Ranks that torchrun or srun has started. Rank 0 runs the job, and tells the others when there is training to do."""

import importlib
import json
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from paring.config.schema import Config
from paring.errors import ParingError, ParingWarning
from paring.run.storage.records import Record

_ORDER, _TAKEN = "order", "taken"


@dataclass
class Launch:
    rank: int
    world: int
    per_node: int
    announced: bool = False

    @cached_property
    def store(self) -> Any:
        from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

        distributed = importlib.import_module("torch.distributed")

        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            slurm = SLURMEnvironment(auto_requeue=False)
            os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
        try:
            store, *_ = next(distributed.rendezvous("env://", self.rank, self.world, timeout=timedelta(minutes=10)))
        except RuntimeError as error:
            raise ParingError(f"the ranks could not meet: {str(error).partition(chr(10))[0]}") from error
        return distributed.PrefixStore(f"paring{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)

    def announce(self, record: Record | None) -> None:
        """Call the others to train with `record`, or let them go. They wait for one of the two.

        The store is not encrypted, so credentials stay here. Each rank takes them from its own command line.
        """
        if not self.announced:
            self.announced = True
            self.store.set(_ORDER, json.dumps(record and record.stored()))
            deadline = time.monotonic() + 30  # under srun, the store ends with this process
            while self.store.add(_TAKEN, 0) < self.world - 1 and time.monotonic() < deadline:
                time.sleep(0.05)

    def awaited_record(self) -> Record | None:
        """However long the baseline takes."""
        try:
            while not self.store.check([_ORDER]):
                time.sleep(0.2)
            order = json.loads(self.store.get(_ORDER))
            self.store.add(_TAKEN, 1)
        except RuntimeError as error:
            raise ParingError("rank 0 has stopped; its message is in its own output") from error
        return None if order is None else Record.from_stored(order)


def find_launch(wanted: Callable[[], int]) -> Launch | None:
    """`wanted` gives the ranks that the config asks for. srun's tasks are one job only if it asks for them all."""
    env = os.environ
    if int(env.get("WORLD_SIZE", 1)) > 1 and "RANK" in env:
        return Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", 1)))
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return None
    if (asked := wanted()) == 1:
        message = (
            f"srun's {tasks} tasks each make a run of their own; for one run, set trainer.num_nodes and trainer.devices"
        )
        warnings.warn(message, ParingWarning, stacklevel=1)
        return None
    nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
    if asked != tasks or tasks % nodes:
        raise ParingError(
            f"trainer.num_nodes x trainer.devices is {asked}, but srun has {tasks} tasks on {nodes} nodes"
        )
    return Launch(int(env["SLURM_PROCID"]), tasks, tasks // nodes)


def with_ranks(config: Config, launch: Launch | None) -> Config:
    """The config with the ranks that there are. They are part of the recipe, since each adds a batch to a step."""
    trainer = config.trainer
    if launch is None:
        if trainer.num_nodes > 1:
            raise ParingError(f"trainer.num_nodes={trainer.num_nodes} needs torchrun or srun to start the ranks")
        return config
    devices, nodes = trainer.devices, launch.world // launch.per_node
    count = len(devices) if isinstance(devices, list) else devices
    unset = () if config.resume else (1,)
    if count not in (launch.per_node, *unset) or trainer.num_nodes not in (nodes, *unset):
        raise ParingError(
            f"the run has trainer.num_nodes={trainer.num_nodes} and trainer.devices={devices}, but the launcher has "
            f"started {launch.per_node} ranks on each of {nodes} machines"
        )
    return config.changed(
        trainer=trainer.changed(devices=devices if count == launch.per_node else launch.per_node, num_nodes=nodes)
    )
