"""`paring search` from end to end. Most tests run the trials in this process, which saves their start-up."""

import shlex
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from language import save_text_model, sentences
from running import (
    checkpoint_of,
    finished,
    read_json,
    start,
    wait_for,
    wandb_history,
    wandb_runs,
    wandb_table,
)

from paring.cli.main import main
from paring.data.batches import ImageData
from paring.errors import ParingError
from paring.run import trials
from paring.run.launch import run_job
from paring.run.processes.process import Interrupted
from paring.search import launcher
from paring.search.proposals import Proposer
from paring.search.recipes import Recipe
from paring.search.schedule import Clock

QUICK = ["search.max_epochs=2", "search.max_drop=10", "search.minutes=10"]


@pytest.fixture
def jobs(monkeypatch):
    """The folders of the jobs that have run. `jobs.before(name)` may raise in a job's place."""

    class Jobs(list):
        before = staticmethod(lambda name: None)

    ran = Jobs()

    def here(record, folder, deadline, trial, log):
        ran.append(folder.name)
        try:
            ran.before(folder.name)
            run_job(record, folder, finished_ok=True, trial=trial)
        except ParingError as error:
            return str(error)

    monkeypatch.setattr(launcher, "run_apart", here)
    return ran


def search(folder, *words, status=0):
    assert main(["search", *QUICK, *words, f"hydra.run.dir={folder}"]) == status
    return read_json(folder / "search.json")


def test_the_winner_alone_sees_the_test_split_and_its_command_makes_it_again(tmp_path, tiny, jobs, monkeypatch, capsys):
    readers, evaluation = set(), ImageData.evaluation
    monkeypatch.setattr(
        ImageData,
        "evaluation",
        lambda data, split: (split == "test" and readers.add(jobs[-1])) or evaluation(data, split),
    )
    words = "logger=wandb", "logger.log_model=true", "search.trials=3", "search.goal=size"
    found = search(folder := tmp_path / "search", *tiny, *words)
    numbers = [f"{trial['number']:03}" for trial in found["trials"]]  # it ends early if the smallest recipe passes
    assert jobs == ["dense", *numbers, "best"] and readers == {"best"} and found["test_scorings"] == 1
    first, best = found["trials"][0], found["trials"][found["best"] - 1]
    assert first["overrides"] == ["quant=ptq"] and found["met"] and "best so far: int8" in capsys.readouterr().out
    summary = read_json(folder / "best" / "summary.json")
    assert summary["exported"]["packed_bytes"] == best["validation"]["bytes"] < first["validation"]["bytes"]
    assert summary["validation"]["exported"] == best["validation"]["score"] and summary["command"] == best["command"]

    again = [word for word in shlex.split(summary["command"])[2:] if not word.startswith("logger")]
    assert main(["train", *again, "logger=none", f"hydra.run.dir={tmp_path / 'again'}"]) == 0
    torch.testing.assert_close(
        *(checkpoint_of(f)["state_dict"] for f in (folder / "best", tmp_path / "again")), rtol=0, atol=0
    )

    *tried, closing = runs = wandb_runs(folder)
    (winner,) = wandb_runs(folder / "best")
    assert len(tried) == len(numbers) and {run["run"][0]["run_group"] for run in (*runs, winner)} == {"search"}
    assert winner["artifact"] and not any(run["artifact"] for run in tried)
    assert [row["bytes"] for row in wandb_table(closing, "search/trials")] == [
        t.get("validation", {}).get("bytes") for t in found["trials"]
    ]
    logged = {key for run in runs for row in wandb_history(run) for key in row}
    keys = [f"validation/{key}" for key in ("score", "bytes", "latency_ms")]
    assert {*keys, "search/frontier_bytes_table.path", "search/frontier_latency_ms_table.path"} <= logged
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    assert f"{best['label']}: " in (tmp_path / "page.html").read_text()


@pytest.mark.long
def test_a_winner_that_went_on_from_other_trials_is_made_again_without_them(tmp_path, tiny, jobs, monkeypatch, capsys):
    first = Recipe(channels=0.8, bits=7, lr=1e-3)
    second = replace(first, blocks=1, steps=3, parent=2)
    recipes = iter([first, second, replace(second, channels=0.4, parent=3)])
    monkeypatch.setattr(Proposer, "next", lambda *_: (recipe := next(recipes, None)) and (recipe, "ladder"))
    words = [
        "model._target_=networks.deep",
        "weights=null",
        "baseline.epochs=1",
        "search.goal=size",
        "search.max_drop=100",
    ]
    found = search(folder := tmp_path / "search", *tiny, *words)
    sizes = [trial["validation"]["bytes"] for trial in found["trials"]]
    assert sizes == sorted(sizes, reverse=True) and found["best"] == 4 and found["survey"]["blocks"]
    assert [trial["steps"] for trial in found["trials"]] == [0, 0, 3, 3]
    assert max(trial["validation"]["drop"] for trial in found["trials"]) < 20  # with SGD too, the features do no harm
    assert "1 block fewer + 40% weights + int8: " in capsys.readouterr().out
    command, shipped = read_json(folder / "best/summary.json")["command"], (folder / "best/model.onnx").read_bytes()
    shutil.rmtree(folder)
    words = [*shlex.split(command)[1:], f"hydra.run.dir={tmp_path / 'again'}"]
    assert main(words) == 0 and (tmp_path / "again/model.onnx").read_bytes() == shipped
    assert read_json(tmp_path / "again/summary.json")["command"] == command
    assert [read_json(tmp_path / f"again/steps/{n}/summary.json")["exported"]["packed_bytes"] for n in "12"] == sizes[
        1:3
    ]
    assert main(words) == 0 and capsys.readouterr().out.count("has finished already") == 3


@pytest.mark.long
def test_a_failed_trial_does_not_end_it_and_an_interrupted_search_repeats_nothing(tmp_path, tiny, jobs, capsys):
    def disturb(name):
        if name == "002":
            raise ParingError("no luck")
        if name == "003" and jobs.count(name) == 1:
            raise Interrupted(signal.SIGINT)

    jobs.before = disturb
    found = search(tmp_path, *tiny, "search.trials=3", status=130)
    assert [trial["status"] for trial in found["trials"]] == ["finished", "failed", "running"]
    assert read_json(tmp_path / "best" / "summary.json")["config"]["quant"]["kind"] == "ptq"
    search(tmp_path, *tiny, "seed=1", status=1)
    assert main(["search", f"resume={tmp_path}"]) == 1
    assert "seed: 0 -> 1" in (errors := capsys.readouterr().err) and "model._target_" in errors

    assert main(["search", f"resume={tmp_path}", "model._target_=networks.Residual"]) == 0
    found = read_json(tmp_path / "search.json")
    assert jobs[:6] == ["dense", "001", "002", "003", "best", "003"] and set(jobs[6:]) <= {"best"}
    assert found["status"] == found["trials"][2]["status"] == "finished" and found["trials"][1]["reason"] == "no luck"


@pytest.mark.long
def test_it_says_so_if_nothing_meets_the_tolerance_and_stops_a_hopeless_trial(tmp_path, tiny, jobs, capsys):
    words = "prune=magnitude prune.sparsity=0.995 quant=none trainer.max_epochs=0 search.max_drop=1 search.trials=1"
    assert not search(tmp_path / "missed", *tiny, *words.split())["met"]
    said = capsys.readouterr().out
    assert "Nothing met the tolerance of 1 point. The nearest is 99.5% sparse" in said and "cannot resolve" in said
    assert "came out of the training data" not in said
    found = search(tmp_path / "stopped", *tiny, *words.split(), "trainer.max_epochs=4", "optim.lr=1e-6", status=1)
    assert found["trials"][0]["stopped"] == "hopeless" and "after 50% of its training" in capsys.readouterr().err


@pytest.mark.long
def test_a_trial_that_would_overrun_stops_at_once_and_leaves_its_pace(tmp_path, tiny, jobs, monkeypatch):
    monkeypatch.setattr(Clock, "allowed", lambda clock, left: 1e-9)
    monkeypatch.setattr(trials, "_WARM_SECONDS", 0)
    monkeypatch.setattr(trials, "_PACE_JUDGED_BETWEEN", (0, 1e12))
    found = search(tmp_path, *tiny, "search.trials=2", "search.max_drop=0.01")
    slow = found["trials"][1]
    assert slow["stopped"] == "slow" and "would have taken" in slow["reason"] and found["best"] == 1
    assert slow["steps"] == 1 < slow["recipe"]["steps"] and slow["train_seconds"] > 0


@pytest.mark.long
def test_given_weights_are_not_validated_on_samples_that_they_may_have_learned(tmp_path, tiny, images, jobs):
    for split in ("train", "test"):
        shutil.copytree(images / split, tmp_path / "images" / split)
    search(folder := tmp_path / "search", *tiny, f"data.root={tmp_path / 'images'}", "search.trials=1")
    counts = {split: sum(row) for split, row in read_json(folder / "best" / "summary.json")["class_counts"].items()}
    files = {split: len(list((images / split).glob("*/*"))) for split in ("train", "test")}
    assert counts["train"] == files["train"] and counts["val"] + counts["test"] == files["test"]


@pytest.mark.long
def test_a_regression_has_a_relative_tolerance_and_goes_on_with_its_label_and_the_users_files(tmp_path, jobs):
    rows = [f"{text}\t{0.1 + 0.7 * label + index / 1000}" for index, (text, label) in enumerate(sentences(100))]
    (tmp_path / "all.tsv").write_text("\n".join(["text\tscore", *rows]))
    words = [
        "model=hf",
        f"model.name={save_text_model(tmp_path / 'bert')}",
        "data=table",
        f"data.root={tmp_path}/all.tsv",
    ]
    words += ["data.label=score", "task=regression", "baseline.epochs=2", "logger=none", "export.latency_seconds=0"]
    folder = tmp_path / "search"
    assert main(["search", *words, "search.trials=1", f"hydra.run.dir={folder}"]) == 0
    found = read_json(folder / "search.json")
    assert found["max_drop"] == pytest.approx(0.02 * found["dense"]["score"], rel=0.05)

    (folder / "best" / "notes.txt").write_text("mine")
    (folder / "best" / "checkpoints" / "last.ckpt").unlink()  # so that the winner's files are copied again
    assert main(["search", f"resume={folder}", "search.max_drop=1"]) == 0
    assert read_json(folder / "best" / "summary.json")["config"]["data"]["label"] == "score"
    assert (folder / "best" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("search search.goal=speed", "'latency' or 'size'"),
        ("search search.max_drop=-1", "search.max_drop"),
        ("search search.methods=[prune/nope]", "prune/nope is not a method"),
        ("search target=tensorrt", "needs a target that runs here"),
        ("train steps=quant=ptq", "must be a list"),
        ("train steps=[quant=ptq,seed=1]", "all steps share seed"),
        ("train steps=[quant=ptq,quant=pqt]", "quant=pqt is not an option"),
        ("train search.minutes=3", "is for `paring search`"),
    ],
)
def test_a_mistake_is_named_before_any_work(tmp_path, capsys, words, cause):
    assert main([*words.split(), f"hydra.run.dir={tmp_path / 'out'}"]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_folder_of_the_users_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "best").mkdir()
    assert main(["search", f"hydra.run.dir={tmp_path}"]) == 1 and "has a best" in capsys.readouterr().err


@pytest.mark.long
def test_a_killed_search_goes_on_under_a_launcher_with_a_users_method(tmp_path, tiny):
    words = [*tiny, *QUICK, "search.trials=3", "plugins=[plugin]", "threads=1", f"hydra.run.dir={tmp_path}"]
    process = start(*words, command="search")
    wait_for((tmp_path / "trials" / "002").exists, process)
    process.kill()
    process.communicate()
    stamp = (tmp_path / "trials" / "001" / "model.onnx").stat().st_mtime_ns
    assert (tmp_path / "best" / "model.onnx").read_bytes() == (tmp_path / "trials" / "001" / "model.onnx").read_bytes()
    finished(start(*words, "search.trials=4", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", command="search"))
    trials = read_json(tmp_path / "search.json")["trials"]
    assert {trial["status"] for trial in trials} == {"finished"} and trials[2]["origin"] == "method"
    assert (tmp_path / "trials" / "001" / "model.onnx").stat().st_mtime_ns == stamp
