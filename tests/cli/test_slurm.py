"""A sweep on a real Slurm of one node, which the test starts on the loopback address and stops again."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from running import REPOSITORY, assert_same_run, finished, free_port, read_json, start, train, wait_for

PROGRAMS = ("slurmctld", "slurmd", "munged", "sbatch")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def output_of(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    if not all(map(shutil.which, PROGRAMS)) or os.geteuid():
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    home, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, ports=[free_port(), free_port()]))
    (home / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    files = [
        f"--{name}={home}/munge.{name.partition('-')[0]}" for name in ("key-file", "socket", "pid-file", "seed-file")
    ]
    with (home / "log").open("w") as log:
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files], stdout=log, stderr=log)]
        try:
            wait_for((home / "munge.socket").exists, daemons[0])
            daemons += [subprocess.Popen([name, "-D"], stdout=log, stderr=log) for name in ("slurmctld", "slurmd")]
            deadline = time.monotonic() + 60
            while "idle" not in output_of("sinfo"):
                assert time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.5)
            yield
            output_of("scancel", "--user=root")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.mark.slow
def test_a_requeued_job_of_a_sweep_resumes_exactly(tmp_path, tiny, slurm):
    words, sweep = [*tiny, "prune=asp", "trainer.max_epochs=60"], tmp_path / "sweep"
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.max_num_timeout=2"]
    process = start("-m", *words, "seed=0,1", *launcher, f"hydra.sweep.dir={sweep}")

    def log():
        return "".join(path.read_text() for path in sweep.glob(".submitit/*_0/*.out"))

    wait_for(lambda: "epoch 1/60" in log(), process)
    (job,) = (path.name for path in sweep.glob(".submitit/*_0"))
    subprocess.run(["scontrol", "requeue", job], check=True)
    finished(process)
    assert "Stopped" in log() and log().count("epoch 1/60") == 1 and log().count("Device: ") == 2
    folders = {read_json(path)["seed"]: path.parent for path in sweep.glob("*/summary.json")}
    assert folders.keys() == {0, 1} and read_json(folders[0] / "summary.json")["environment"]["threads"] == 1
    train(tmp_path / "whole", *words)
    assert_same_run(tmp_path / "whole", folders[0])


@pytest.mark.slow
def test_sruns_tasks_make_one_run(tmp_path, tiny, slurm, monkeypatch):
    for name, value in {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }.items():
        monkeypatch.setenv(name, value)
    words = [*tiny, "prune=gradual", "quant=qat", "trainer.devices=2", "trainer.accelerator=cpu"]
    command = [sys.executable, REPOSITORY / "train.py", *words, f"hydra.run.dir={tmp_path / 'srun'}"]
    subprocess.run(["srun", "--ntasks=2", "--cpus-per-task=1", *command], check=True, timeout=400)
    assert train(tmp_path / "own", *words)["steps"] == 9
    assert_same_run(tmp_path / "own", tmp_path / "srun")
