"""Driving the commands, and reading what they leave."""

import contextlib
import json
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from paring.cli.main import main
from paring.config.defaults import ROOT
from paring.config.schema import PluginConfig
from paring.plugins.registry import TARGETS, TASKS
from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars
from paring.run import stages
from paring.run.given import GivenSource
from paring.run.processes.process import SIGNALS
from paring.run.start import open_run
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.training.monitor import Monitor
from paring.run.workload import from_config
from paring.sources.objects import Objects
from paring.targets.backend import backend_of
from paring.targets.onnx.stored_zeros import nonzeros_in
from paring.tasks.choice import scorer_for

REPOSITORY = Path(__file__).parents[1]
TARGET = "model._target_=networks.Residual"


def config_of(*overrides, config_dir=None):
    return config_for(Request("train", list(overrides), config_dir))


def job_of(*overrides):
    record = Record("train", config_of(*overrides), list(overrides))
    return open_run(record, RunFolder(Path("unused")), Bars(enabled=False), from_config)


def read_json(path):
    return json.loads(Path(path).read_text())


def train(folder, *overrides):
    assert main(["train", *overrides, f"hydra.run.dir={folder}"]) == 0
    return read_json(folder / "summary.json")


class _Trained(BaseException):
    pass


def until_export(*overrides):
    """Run a job up to its finished checkpoint, which saves the seconds that two exports take."""

    def stop(*_):
        raise _Trained

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Trained):
        patch.setattr(stages, "export_and_measure", stop)
        main(["train", *overrides])


def start(*words, command=None, **options):
    """`python train.py`, or `paring COMMAND`, in a process of its own."""
    command = [
        sys.executable,
        *(["-m", "paring", command] if command else [str(REPOSITORY / "train.py")]),
        *map(str, words),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finished(process, status=0):
    try:
        output = process.communicate(timeout=500)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def send(number):
    """To this process. With another handler than Paring's, it would end the worker without a word."""
    assert signal.getsignal(number) == SIGNALS._handle
    signal.raise_signal(number)


@contextmanager
def signal_at(step, label="Compression", number=signal.SIGTERM):
    """Send this process a real signal while it takes that optimizer step."""
    original = Monitor.on_train_batch_start

    def hook(self, trainer, *args):
        original(self, trainer, *args)
        if self.label == label and trainer.global_step == step - 1:
            send(number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "on_train_batch_start", hook)
        yield


def checkpoint_of(folder):
    return torch.load(folder / "checkpoints" / "last.ckpt", weights_only=True)


def assert_same_run(first, second):
    """The live weights and the weights that ship are equal bit for bit."""
    a, b = checkpoint_of(first), checkpoint_of(second)
    assert a["global_step"] == b["global_step"]
    torch.testing.assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(a["paring"]["evaluated"], b["paring"]["evaluated"], rtol=0, atol=0)


def assert_resumes(tmp_path, words, stop, capsys):
    """Stop a run at that step, and go on with the command that it prints. `whole` has the run without a stop."""
    with signal_at(stop):
        assert main(["train", *words, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    printed = shlex.split(capsys.readouterr().out.rpartition("To go on: paring train ")[2])
    until_export(
        *(next(w for w in words if w.lstrip("+").startswith(p[:-3])) if p.endswith("=...") else p for p in printed)
    )
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def onnx_weights(path):
    """The weight of each Conv and Gemm, found by walking the graph; integers count from their zero point."""
    graph = onnx.load(path).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    weights = []
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm") and node.input[1] in arrays:
            weights.append(arrays[node.input[1]])
        elif node.op_type in ("Conv", "Gemm") and (source := producers[node.input[1]]).op_type == "DequantizeLinear":
            weights.append(arrays[source.input[0]].astype(np.int32) - int(arrays[source.input[2]].flat[0]))
    return weights


def nonzeros_of(path):
    return nonzeros_in(onnx.load(path).graph)


def fullest_group(weight, m=4):
    """The most non-zeros among any m consecutive input channels."""
    weight = np.asarray(weight)
    return max(int((weight[:, start : start + m] != 0).sum(1).max()) for start in range(0, weight.shape[1], m))


def wandb_runs(folder):
    """The records of each offline run directly in `folder`, by type, read back with W&B's own inspector."""
    runs = []
    for path in sorted(folder.glob("wandb/offline-run-*")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)]
        records = defaultdict(list, path=path)
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
            record = json.loads(line)
            records[record["type"]].append(record[record["type"]])
        runs.append(records)
    return runs


def wandb_history(run):
    return [record["item"] for record in run["history"]]


def wandb_table(run, key):
    path = next(row[f"{key}.path"] for row in wandb_history(run) if f"{key}.path" in row)
    table = read_json(run["path"] / "files" / path)
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def assert_parity(actual, expected):
    """Every output is close, and most are equal. In the others, a tie has been rounded the other way."""
    errors = (actual - expected.detach()).abs().flatten(1).amax(1) / expected.detach().std()
    assert errors.max() < 0.05 and (errors < 2e-3).float().mean() >= 0.7, errors.sort().values


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def build_task(settings, classes):
    return scorer_for(PluginConfig(settings), classes)


def workload_of(model, data, *words, **keywords):
    """What `paring.compress` makes of these objects."""
    return GivenSource(Objects(model, data, **keywords))(
        config_of("model=given", "data=given", *words), Bars(enabled=False)
    )


@contextlib.contextmanager
def example_plugins():
    """Let `plugins=` import the examples, and forget afterwards what they have registered."""
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(TASKS), mock.patch.dict(TARGETS):
        patch.syspath_prepend(ROOT / "examples")
        try:
            yield
        finally:
            for name in ("own_task", "own_target"):
                sys.modules.pop(name, None)


def backend(target, format="int"):
    return backend_of(TARGETS[target], format)
