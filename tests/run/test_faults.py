"""Faults, with real processes and real signals."""

import os
import random
import resource
import signal
import time

import pytest
import torch
from running import (
    TARGET,
    assert_same_run,
    checkpoint_of,
    finished,
    signal_at,
    start,
    train,
    wait_for,
    wandb_runs,
)

from paring.cli.main import main

JOB = [
    "prune=gradual",
    "quant=qat",
    "ema=ema",
    "weights=null",
    "baseline.epochs=6",
    "trainer.max_epochs=6",
    "checkpoint.every_steps=2",
]


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, *tiny, *JOB)
    return folder


MOMENTS = {
    "baseline": "cache/*/last.ckpt",
    "baseline write": "cache/*/.last.ckpt.*",
    "write": "run/checkpoints/.last.ckpt.*",
    "training": "run/checkpoints/last.ckpt",
    "start": "run/run.json",
}


def kill_and_resume(tmp_path, tiny, whole, moment, delay):
    process = start(*tiny, *JOB, f"cache_dir={tmp_path / 'cache'}", f"hydra.run.dir={tmp_path / 'run'}")
    if moment == "write":
        wait_for(lambda: any(tmp_path.glob(MOMENTS["training"])), process)
    wait_for(lambda: any(tmp_path.glob(MOMENTS[moment])), process)
    time.sleep(0 if "write" in moment else delay)
    process.kill()
    finished(process, -signal.SIGKILL)
    assert main(["train", f"resume={tmp_path / 'run'}", TARGET]) == 0
    assert_same_run(tmp_path / "run", whole)
    assert not list(tmp_path.glob("run/**/*.partial"))


@pytest.mark.parametrize("moment", ["baseline", "write"])
@pytest.mark.long
def test_kill_and_resume(tmp_path, tiny, whole, moment):
    kill_and_resume(tmp_path, tiny, whole, moment, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("trial", range(20))
def test_kill_at_random_moments(tmp_path, tiny, whole, trial):
    kill_and_resume(tmp_path, tiny, whole, list(MOMENTS)[trial % 5], 1.5 * random.Random(trial).random() ** 2)


@pytest.mark.long
def test_sigterm_saves_closes_wandb_and_says_how_to_go_on(tmp_path, tiny):
    process = start(*tiny, "prune=asp", "logger=wandb", "trainer.max_epochs=9999", f"hydra.run.dir={tmp_path}")
    wait_for(lambda: "validation accuracy" in process.stdout.readline(), process)
    process.terminate()
    output = finished(process, 143)
    assert f"resume={tmp_path}" in output and "Traceback" not in output
    assert checkpoint_of(tmp_path)["global_step"] >= 7 and wandb_runs(tmp_path)[0]["exit"][0]["exit_code"] == 1


@pytest.mark.long
def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path, tiny, whole, capsys):
    with signal_at(3):
        assert main(["train", *tiny, *JOB, f"hydra.run.dir={tmp_path}"]) == 143
    before = (tmp_path / "checkpoints" / "last.ckpt").read_bytes()

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    output = finished(start(f"resume={tmp_path}", TARGET, preexec_fn=fill_the_disk), 1)
    assert "cannot write" in output and "last.ckpt" in output and "Traceback" not in output
    assert [path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()] == [before]
    assert main(["train", f"resume={tmp_path}", TARGET]) == 0
    assert_same_run(tmp_path, whole)


def test_a_folder_that_cannot_be_written_is_named(tmp_path, tiny, capsys):
    if os.geteuid() == 0:  # no permission stops root
        (tmp_path / "closed").touch()
    else:
        (tmp_path / "closed").mkdir(0o555)
    assert main(["train", *tiny, f"hydra.run.dir={tmp_path / 'closed' / 'run'}"]) == 1
    assert f"cannot write to {tmp_path / 'closed' / 'run'}" in capsys.readouterr().err


def test_a_nan_loss_stops_the_run_and_spares_the_checkpoint(tmp_path, tiny, capsys):
    assert (
        main(
            [
                "train",
                *tiny,
                "prune=asp",
                "optim.lr=1e30",
                "checkpoint.every_steps=1",
                f"hydra.run.dir={tmp_path}",
            ]
        )
        == 1
    )
    assert "has diverged" in capsys.readouterr().err
    assert all(torch.isfinite(tensor).all() for tensor in checkpoint_of(tmp_path)["state_dict"].values())
    assert not (tmp_path / "summary.json").exists()


def test_a_failure_of_wandb_costs_nothing(tmp_path, tiny, capsys):
    summary = train(tmp_path, *tiny, "logger=wandb", "logger.project=no/slashes")
    assert "W&B failed" in capsys.readouterr().err and summary["exported"]["accuracy"] > 0.9


def test_a_model_that_cannot_be_exported_is_refused_before_its_training(tmp_path, tiny, capsys):
    words = [*tiny, "model._target_=networks.Unexportable", "prune=asp", "trainer.max_epochs=1"]
    assert main(["train", *words, f"hydra.run.dir={tmp_path}"]) == 1
    assert "before any long work" in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()


def test_a_failed_export_keeps_the_trained_model(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setattr("paring.run.whole_model.rehearse", lambda *_: None)
    words = [*tiny, "model._target_=networks.Unexportable", "prune=asp", "trainer.max_epochs=1"]
    assert main(["train", *words, f"hydra.run.dir={tmp_path}"]) == 1
    assert "trained model is safe" in capsys.readouterr().err
    assert checkpoint_of(tmp_path)["global_step"] == 7 and (tmp_path / "model.safetensors").exists()
