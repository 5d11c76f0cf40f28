"""What a run takes for granted about schedulers, systems and devices."""

import os
import shutil
import subprocess
import sys

import networks
import pytest
import torch
from running import REPOSITORY, finished, read_json, start, train, until_export

from paring.run.processes.process import cores


@pytest.mark.long
def test_under_slurm_the_allocation_counts_and_a_stray_checkpoint_does_not(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another job's")
    monkeypatch.delenv("OMP_NUM_THREADS")
    for name, value in {"NTASKS": "1", "JOB_NAME": "job", "CPUS_PER_TASK": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    summary = train(tmp_path / "run", *tiny, "prune=magnitude", "trainer.max_steps=2")
    assert cores() == summary["environment"]["threads"] == 1 and summary["steps"] == 2
    assert summary["environment"]["device"] in capsys.readouterr().out.partition("Device: ")[2].splitlines()[0]


def test_determinism_covers_the_baseline_and_the_one_off_steps(tmp_path, tiny, monkeypatch):
    seen, forward = set(), networks.Residual.forward

    def watched(self, x):
        seen.add(torch.are_deterministic_algorithms_enabled())
        return forward(self, x)

    monkeypatch.setattr(networks.Residual, "forward", watched)
    words = ["weights=null", "baseline.epochs=1", "prune=asp", "trainer.max_epochs=0", "trainer.deterministic=true"]
    until_export(*tiny, *words, f"hydra.run.dir={tmp_path}")
    assert seen == {True} and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.long
def test_a_sweep_runs_without_posix_signals_and_in_an_ascii_locale(tmp_path, tiny, images):
    """The nearest that Linux comes to Windows."""
    removal = "import signal\ndel signal.SIGUSR2, signal.SIGKILL, signal.pthread_kill\n"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif '-P' in sys.orig_argv:\n    exec({removal!r})\n")
    root = shutil.copytree(images, tmp_path / "images")
    for split in root.iterdir():
        (split / "red").rename(split / "\u8d64")
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252", "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    finished(start("-m", *tiny, f"data.root={root}", f"hydra.sweep.dir={tmp_path / 'sweep'}", env=environment))
    assert read_json(next(tmp_path.glob("sweep/*/summary.json")))["classes"][2] == "\u8d64"


@pytest.mark.slow
def test_a_rank_that_is_stuck_after_another_has_failed_ends_the_job(tmp_path, tiny):
    words = ["model._target_=networks.Stuck", "prune=magnitude", "trainer.devices=2", "trainer.accelerator=cpu"]
    assert "another rank stopped" in finished(start(*tiny, *words, f"hydra.run.dir={tmp_path}"), 1)


def test_text_files_are_never_opened_in_the_locales_encoding():
    rule = [sys.executable, "-m", "ruff", "check", "--isolated", "--preview", "--select=PLW1514", REPOSITORY / "src"]
    assert subprocess.run(rule, capture_output=True).returncode == 0
    assert not [path for path in REPOSITORY.glob("src/**/*.py") if ".read_text()" in path.read_text()]
