"""Scores beyond accuracy: their values, and their way through runs, scans and pages."""

import csv
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from running import assert_resumes, build_task, read_json, train, until_export, wandb_runs

import paring
from paring.cli.main import main
from paring.errors import ParingError
from paring.scoring.pairs import paired_drop
from paring.scoring.scorer import evaluate

REGRESSOR = ["model=custom", "model._target_=networks.regressor", "data=custom", "data._target_=samples.Numbers"]


def score(task, outputs, targets):
    return evaluate(task, outputs.split(7), targets.split(7))[task.metric.name]


def test_classifiers_metrics_are_those_of_the_whole_split():
    logits, labels = torch.randn(200, 8), torch.randint(7, (200,)) * (torch.rand(200) < 0.6)  # uneven, and none is 7
    guesses, classes = logits.argmax(1), list("abcdefgh")
    right = [((guesses == c) & (labels == c)).sum() for c in range(8)]
    expected = {
        "top5": (logits.topk(5).indices == labels[:, None]).any(1).float().mean(),
        "f1": np.mean([2 * right[c] / ((guesses == c).sum() + (labels == c).sum()) for c in range(8)]),
        "balanced_accuracy": np.mean([right[c] / (labels == c).sum() for c in range(7)]),
    }
    for name, value in expected.items():
        assert score(build_task({"kind": "classification", "metric": name}, classes), logits, labels) == pytest.approx(
            float(value)
        )


def test_regressions_metrics_skip_missing_targets_and_never_broadcast():
    outputs, targets = torch.randn(50, 1), torch.randn(50)
    targets[3] = torch.nan
    errors = (outputs[:, 0] - targets)[~targets.isnan()]
    rmse = float(errors.square().mean().sqrt())
    for name, value in {"mae": float(errors.abs().mean()), "rmse": rmse, "psnr": 20 * math.log10(4 / rmse)}.items():
        task = build_task({"kind": "regression", "metric": name, "peak": 4}, [])
        assert score(task, outputs, targets) == pytest.approx(value, rel=1e-5) and task.metric.higher_is_better == (
            name == "psnr"
        )
    with pytest.raises(ParingError, match="the targets are"):
        task.loss(torch.zeros(4, 4), torch.zeros(4))


def test_a_metric_that_keeps_its_samples_has_a_score_and_an_interval():
    task = paring.CustomTask(F.mse_loss, torchmetrics.SpearmanCorrCoef(), name="spearman")
    targets = torch.randn(200)
    good, poor = targets + 0.3 * torch.randn(200), targets + torch.randn(200)
    exact = [float(torchmetrics.functional.spearman_corrcoef(side, targets)) for side in (good, poor)]
    found = paired_drop(task, poor.split(16), good.split(16), list(targets.split(16)))
    assert score(task, good, targets) == pytest.approx(exact[0]) and found["drop"] == pytest.approx(exact[0] - exact[1])
    assert 0.01 < found["drop_error"] < 0.1
    padded = task.statistics(good, targets) + task.statistics(poor, task.ignored(targets))
    assert task.scores(padded)["spearman"] == pytest.approx(exact[0])


@pytest.mark.long
def test_lower_is_better_in_checkpoints_plans_and_the_report(tmp_path, quick, capsys):
    words = [*REGRESSOR, *quick, "task.metric=mae", "baseline.lr=0.02"]
    mild = train(
        tmp_path / "runs/mild",
        *words,
        "prune=sensitive",
        "prune.max_drop=0.05",
        "checkpoint.best=true",
        "logger=wandb",
        "distill=kd",
    )
    harsh = train(tmp_path / "runs/harsh", *words, "prune=magnitude", "prune.sparsity=0.97", "trainer.max_epochs=0")
    assert mild["metric"] == {"name": "mae", "higher_is_better": False, "points": 1} and "classes" not in mild
    assert (
        harsh["exported"]["drop"] == pytest.approx(harsh["exported"]["score"] - harsh["dense"]["score"])
        and harsh["exported"]["drop_low"] > 0.2
    )
    plan = read_json(tmp_path / "runs/mild/plan.json")
    assert plan["baseline"] < plan["mae"] <= plan["baseline"] + 0.05 and plan["overall"] > 0.1
    scores = [row["val/mae"] for row in read_json(tmp_path / "runs/mild/history.json") if "val/mae" in row]
    best = torch.load(tmp_path / "runs/mild/checkpoints/best.ckpt")
    assert best["epoch"] == scores.index(min(scores)) != scores.index(max(scores))
    assert wandb_runs(tmp_path / "runs/mild")

    capsys.readouterr()
    assert (
        main(
            [
                "report",
                str(tmp_path / "runs"),
                "-o",
                str(tmp_path / "report.html"),
                "--goal",
                "size",
                "--max-drop",
                "0.1",
            ]
        )
        == 0
    )
    assert f"Ship {tmp_path / 'runs/mild'}" in capsys.readouterr().out
    with (tmp_path / "results.csv").open() as stream:
        assert {float(row["score"]) for row in csv.DictReader(stream)} == {
            run["exported"]["mae"] for run in (mild, harsh)
        }

    assert main(["eval", str(tmp_path / "runs/mild"), *REGRESSOR[2:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(mild["exported"]["score"])
    np.save(tmp_path / "x.npy", np.ones(6))
    assert main(["predict", str(tmp_path / "runs/mild"), str(tmp_path / "x.npy"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(1.5, abs=0.5)


DETECTOR = ["model=custom", "model._target_=detector.Detector", "data=custom", "data._target_=detector.Scenes"]
DETECTOR += ["task=custom", "task._target_=detector.task"]


@pytest.fixture
def examples(monkeypatch):
    from running import REPOSITORY

    monkeypatch.syspath_prepend(REPOSITORY / "examples")


@pytest.mark.long
def test_a_custom_task_with_ragged_targets_resumes_exactly(tmp_path, quick, capsys, examples):
    words = [
        *DETECTOR,
        *quick,
        "data.scenes=96",
        "baseline.epochs=1",
        "prune=sensitive",
        "prune.delta_rate=0.45",
        "distill=kd",
    ]
    until_export(*words, f"hydra.run.dir={tmp_path / 'whole'}")
    assert_resumes(tmp_path, words, 4, capsys)


@pytest.mark.slow
def test_the_detector_of_the_examples_keeps_its_map(tmp_path, quick, capsys, examples):
    summary = train(tmp_path, *DETECTOR, *quick, "quant=ptq")
    assert summary["metric"]["name"] == "map" and 0.3 < summary["dense"]["score"] < summary["exported"]["score"] + 0.03
    assert main(["eval", str(tmp_path), *DETECTOR[2:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["score"] == pytest.approx(summary["exported"]["score"])


@pytest.mark.long
def test_a_search_holds_a_regressor_to_its_tolerance_in_the_metrics_units(tmp_path, quick):
    settings = ["search.goal=size", "search.max_drop=0.05", "search.trials=2", "search.max_epochs=4", "threads=1"]
    assert main(["search", *REGRESSOR, *quick, "baseline.lr=0.02", *settings, f"hydra.run.dir={tmp_path}"]) == 0
    search, best = read_json(tmp_path / "search.json"), read_json(tmp_path / "best/summary.json")
    assert [trial["status"] for trial in search["trials"]] == ["finished"] * 2 and search["met"]
    assert best["validation"]["exported"] <= best["validation"]["dense"] + 0.05


@pytest.mark.long
def test_ranks_add_up_a_metric_that_keeps_its_samples(tmp_path, quick):
    task = ["task=custom", "task._target_=ideas.ranking", "trainer.devices=2", "trainer.max_epochs=1", "threads=1"]
    summary = train(tmp_path, *REGRESSOR, *quick, *task, "data.held_out=70")
    last = read_json(tmp_path / "history.json")[-1]
    assert last["val/images"] == 70 and last["val/spearman"] == pytest.approx(
        summary["validation"]["exported"], abs=1e-4
    )


def squared_error(output, target):
    return (output - target).square().mean()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchmetrics.MeanSquaredError() + torchmetrics.MeanAbsoluteError(),
        lambda: torchmetrics.MultioutputWrapper(torchmetrics.MeanAbsoluteError(), 3),
        torchmetrics.R2Score,
    ],
)
def test_a_metric_that_is_made_of_others_or_grows_its_states_scores_as_it_does_by_itself(make):
    outputs, targets = torch.randn(2, 40, 3)
    task = paring.CustomTask(squared_error, make(), name="mine", higher_is_better=False)
    found = evaluate(task, outputs.split(16), targets.split(16))["mine"]
    assert found == pytest.approx(float(make()(outputs, targets).mean()), rel=1e-5)
    assert paired_drop(task, outputs.split(16), outputs.split(16), list(targets.split(16)))["drop"] == 0


def test_a_loss_with_a_name_is_the_score():
    scores = evaluate(paring.CustomTask(squared_error, name="x"), [torch.ones(4)], [torch.zeros(4)])
    assert scores["x"] == 1


def test_a_metric_that_is_an_error_names_itself_and_r2_tells_chance():
    def loss(output, target):
        return (output - target).square().mean()

    assert paring.CustomTask(loss, torchmetrics.MeanSquaredError()).metric.name == "mean_squared_error"
    task, target = paring.CustomTask(loss, torchmetrics.R2Score()), torch.arange(8.0)
    assert task.skill([target], [target]) == 1 and task.skill([-target], [target]) < 0
