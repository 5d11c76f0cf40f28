import csv
import json
import os
import signal
import statistics
from pathlib import Path

import pytest
from running import (
    assert_same_run,
    finished,
    read_json,
    send,
    start,
    train,
    wait_for,
    wandb_history,
    wandb_runs,
    wandb_table,
)

from paring.cli.main import main


def keys_read(spec):
    """Every metric that a panel of the workspace refers to."""
    if isinstance(spec, dict):
        if spec.get("name") == "tableKey":
            yield f"{spec['value']}.path"
        for key, value in spec.items():
            if key in ("metrics", "xAxis", "yAxis") and (key == "metrics" or "/" in str(value)):
                yield from (name.removeprefix("summary:") for name in ([value] if isinstance(value, str) else value))
            else:
                yield from keys_read(value)
    for item in spec if isinstance(spec, list) else ():
        yield from keys_read(item)


@pytest.mark.long
def test_a_parallel_sweep_its_summary_and_the_dashboard(tmp_path, tiny, capfd):
    sweep = tmp_path / "sweep"
    words = [
        *tiny,
        "weights=null",
        "baseline.epochs=2",
        "logger=wandb",
        "prune=gradual",
        "trainer.max_epochs=1",
        f"cache_dir={tmp_path / 'cache'}",
    ]
    words += [f"hydra.sweep.dir={sweep}", "seed=0,1"]
    output = finished(
        start("-m", "prune.sparsity=0.5,0.9,1.5", *words, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"),
        1,
    )
    assert "2 of 6 jobs failed" in output and "seed=1: prune.sparsity=1.5: should be less than 1" in output
    assert len(list(tmp_path.glob("cache/baseline-*"))) == 2
    assert sum(path.read_text().count("Baseline, epoch 1/2") for path in sweep.glob("*/output.txt")) == 2

    paths = sorted(sweep.glob("*/summary.json"))
    summaries, jobs = [read_json(path) for path in paths], [wandb_runs(path.parent)[0] for path in paths]
    assert {summary["environment"]["threads"] for summary in summaries} == {max(len(os.sched_getaffinity(0)) // 2, 1)}
    (closing,) = wandb_runs(sweep)
    identities = [run["run"][0] for run in (*jobs, closing)]
    assert len({run["run_id"] for run in identities}) == 5 and {run["run_group"] for run in identities} == {"sweep"}
    for point, sparsity in zip(wandb_table(closing, "sweep/recipes"), (0.5, 0.9), strict=True):
        accuracies = [s["exported"]["accuracy"] for s in summaries if s["config"]["prune"]["sparsity"] == sparsity]
        expected = [sparsity, statistics.mean(accuracies), statistics.stdev(accuracies)]
        assert [point["sparsity"], point["accuracy"], point["accuracy_std"]] == pytest.approx(expected, abs=1e-3)
    assert len(list(csv.DictReader((sweep / "results.csv").read_text().splitlines()))) == 4

    stamps = [path.stat().st_mtime_ns for path in paths]
    assert main(["train", "-m", "prune.sparsity=0.9,0.5", *words]) == 0
    assert [path.stat().st_mtime_ns for path in paths] == stamps and capfd.readouterr().out.count(
        "finished already"
    ) == 4

    assert main(["sensitivity", *tiny, "logger=wandb", f"hydra.run.dir={tmp_path / 'scan'}"]) == 0
    (scan,) = wandb_runs(tmp_path / "scan")
    curve = [row["accuracy"] for row in wandb_table(scan, "sensitivity/unstructured_table") if row["layer"] == "fc"]
    assert curve == [point["accuracy"] for point in read_json(tmp_path / "scan" / "sensitivity.json")["layers"]["fc"]]
    capfd.readouterr()
    assert main(["dashboard", "--dry-run"]) == 0
    wanted = set(keys_read(json.loads(capfd.readouterr().out)))
    logged = {key for run in (jobs[0], closing, scan) for row in wandb_history(run) for key in row}
    searches = {f"validation/{key}" for key in ("score", "bytes", "latency_ms")}  # which tests/search sees logged
    searches |= {f"search/frontier_{cost}_table.path" for cost in ("bytes", "latency_ms")}
    assert len(wanted) == 26 and "exported/packed_bytes" in wanted and wanted - logged == searches


@pytest.mark.long
def test_a_crash_is_named_and_spoils_no_other_job(tmp_path, tiny, capfd):
    words = [
        *tiny,
        "model._target_=networks.fragile",
        "model.crash=true,false",
        f"hydra.sweep.dir={tmp_path}",
    ]
    assert main(["train", "-m", *words]) == 1
    assert "model.crash=True: it was killed by SIGKILL" in capfd.readouterr().err
    assert len(list(tmp_path.glob("*/summary.json"))) == 1


@pytest.mark.long
def test_a_preempted_submitit_job_is_requeued_and_resumes(tmp_path, tiny):
    words = [*tiny, "prune=asp", "trainer.max_epochs=25"]
    process = start("-m", *words, "hydra/launcher=submitit_local", f"hydra.sweep.dir={tmp_path / 'sweep'}")

    def log():
        return "".join(path.read_text() for path in tmp_path.glob("sweep/.submitit/*/*.out"))

    wait_for(lambda: "epoch 1/25" in log(), process)
    (controller,) = (int(path.name) for path in tmp_path.glob("sweep/.submitit/[0-9]*"))
    for task in Path(f"/proc/{controller}/task/{controller}/children").read_text().split():
        os.kill(int(task), signal.SIGUSR2)  # what Slurm sends
    finished(process)
    assert "Stopped" in log() and log().count("epoch 1/25") == 1
    train(tmp_path / "whole", *words)
    assert_same_run(tmp_path / "whole", next(tmp_path.glob("sweep/*/summary.json")).parent)


def test_an_interrupted_scan_goes_on(tmp_path, tiny, monkeypatch):
    from paring.calibration.scans.scanner import Scanner

    evaluate, calls = Scanner.evaluate, []

    def counted(self, plan):
        calls.append(list(plan))
        if len(calls) == 3:
            send(signal.SIGTERM)
        return evaluate(self, plan)

    monkeypatch.setattr(Scanner, "evaluate", counted)
    words = [
        "sensitivity",
        *tiny,
        "sensitivity.kinds=[unstructured]",
        "sensitivity.sparsities=[0.5]",
        f"hydra.run.dir={tmp_path}",
    ]
    assert [main(words), main(words)] == [143, 0]
    assert len(calls) == 5 + 1 + 1 and len(read_json(tmp_path / "sensitivity.json")["layers"]) == 5
