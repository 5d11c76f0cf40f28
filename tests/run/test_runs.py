import json
import shutil
import signal
import subprocess
import zipfile

import onnx
import pytest
import torch
from networks import Residual
from running import (
    REPOSITORY,
    TARGET,
    assert_same_run,
    checkpoint_of,
    finished,
    fullest_group,
    onnx_weights,
    read_json,
    signal_at,
    start,
    train,
    wandb_history,
    wandb_runs,
    wandb_table,
)
from safetensors.torch import load_file

import paring
from paring.cli.main import main
from paring.targets.onnx import onnx_file

pytestmark = pytest.mark.long

MAIN = ["prune=asp", "quant=qat", "trainer.max_epochs=2"]


def test_the_demo(tmp_path):
    output = finished(start("prune=asp", "quant=qat", "logger.log_model=true", f"hydra.run.dir={tmp_path}"))
    summary = read_json(tmp_path / "summary.json")
    dense, exported = summary["dense"], summary["exported"]
    assert exported["accuracy"] >= max(0.87, dense["accuracy"] - 0.01) and exported["agreement"] >= 0.99
    assert dense["bytes"] >= 3 * exported["bytes"] == 3 * (tmp_path / "model.onnx").stat().st_size
    assert (exported["integer_layers"], exported["float_layers"], summary["test_images"]) == (6, 0, 2000)
    assert [fullest_group(weight) for weight in onnx_weights(tmp_path / "model.onnx")[1:]] == [2] * 5
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert metadata["classes"][1] == "Trouser" and metadata["preprocessing"]["center_crop"] == [28, 28]
    assert "warn" not in output.lower() and "wandb sync" in output and "Skipped (prune) conv1" in output

    (run,) = wandb_runs(tmp_path)
    config, history = run["run"][0]["config"]["update"], wandb_history(run)
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert (config["environment"]["git_commit"] or "").startswith(commit)
    assert config["prune"]["m"] == 4 and config["environment"]["versions"]["torch"] in torch.__version__
    steps = [row for row in history if "train/loss" in row]
    assert [row["train/loss"] for row in steps] == [
        r["train/loss"] for r in read_json(tmp_path / "history.json") if "train/loss" in r
    ]
    assert steps[-1]["trainer/global_step"] == summary["steps"] and steps[-1]["train/sparsity"] == 0.5
    assert history[-1]["exported/accuracy"] == exported["accuracy"]
    assert [row["sparsity"] for row in wandb_table(run, "layers_table")] == [
        row["sparsity"] for row in summary["layers"]
    ]
    (model,) = (artifact for artifact in run["artifact"] if artifact["type"] == "model")
    assert {entry["path"] for entry in model["manifest"]["contents"]} == {
        "model.onnx",
        "model.packed.onnx",
        "model.safetensors",
    }


@pytest.fixture(scope="module")
def done(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("done")
    train(folder, *tiny, *MAIN, "ema=ema", "checkpoint.best=true")
    return folder


def test_ctrl_c_and_resume_continue_one_wandb_run(tmp_path, tiny, done, capsys):
    with signal_at(5, number=signal.SIGINT):
        words = [
            *tiny,
            *MAIN,
            "ema=ema",
            "checkpoint.best=true",
            "logger=wandb",
            "trainer.log_every_n_steps=1",
        ]
        assert main(["train", *words, f"hydra.run.dir={tmp_path}"]) == 130
    assert f"paring train resume={tmp_path} {TARGET}" in capsys.readouterr().out
    assert main(["train", f"resume={tmp_path / 'checkpoints' / 'last.ckpt'}", TARGET, "prune=asp"]) == 0
    assert_same_run(tmp_path, done)
    assert (tmp_path / "model.onnx").read_bytes() == (done / "model.onnx").read_bytes()
    runs = wandb_runs(tmp_path)
    assert len({run["run"][0]["run_id"] for run in runs}) == 1 and [run["exit"][0]["exit_code"] for run in runs] == [
        1,
        0,
    ]
    assert [row["trainer/global_step"] for run in runs for row in wandb_history(run) if "train/loss" in row] == list(
        range(1, 15)
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([TARGET, "prune.n=1"], "prune.n: 2 -> 1"),
        ([TARGET, "prune=gradual", "prune.sparsity=0.5"], "prune: asp -> gradual"),
        ([TARGET, "seed=1"], "seed: 0 -> 1"),
        ([], f"add: {TARGET}"),
    ],
)
def test_a_conflicting_resume_is_refused_with_the_difference(done, capsys, words, message):
    assert main(["train", f"resume={done}", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_finished_run_is_never_overwritten(tiny, done, capsys):
    before = {path: path.read_bytes() for path in done.rglob("*") if path.is_file()}
    assert main(["train", *tiny, "seed=1", f"hydra.run.dir={done}"]) == 1
    assert main(["train", *tiny, *MAIN, "ema=ema", "checkpoint.best=true", f"hydra.run.dir={done}"]) == 1
    assert main(["train", f"resume={done}", TARGET]) == 0
    assert {path: path.read_bytes() for path in before} == before


def test_a_checkpoint_alone_resumes_but_not_on_other_data(tmp_path, images, done, capsys):
    shutil.copy(done / "checkpoints" / "best.ckpt", tmp_path / "copy.ckpt")
    moved = shutil.copytree(images, tmp_path / "moved")
    words = ["train", f"resume={tmp_path / 'copy.ckpt'}", TARGET, f"data.root={moved}"]
    assert main([*words, f"hydra.run.dir={tmp_path / 'a'}"]) == 0
    assert_same_run(tmp_path / "a", done)
    (moved / "train" / "red" / "0.png").unlink()
    assert main([*words, f"hydra.run.dir={tmp_path / 'b'}"]) == 1
    assert "have changed" in capsys.readouterr().err


def test_export_gives_the_runs_own_files(tmp_path, done):
    assert main(["export", str(done / "checkpoints" / "last.ckpt"), "-o", str(tmp_path)]) == 1
    assert main(["export", str(done / "checkpoints" / "last.ckpt"), TARGET, "-o", str(tmp_path)]) == 0
    for name in ("model.onnx", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (done / name).read_bytes()
    with pytest.raises(paring.ParingError, match="your own model"):
        paring.load(done)
    averaged, live = (
        paring.load(done, Residual()).fc.weight,
        checkpoint_of(done)["state_dict"]["model.fc.weight"],
    )
    assert not averaged.equal(live)


def test_the_baseline_is_cached_by_seed_and_resumes(tmp_path, tiny, capsys):
    words = [*tiny, "weights=null", "baseline.epochs=2", "model=small_cnn", "~model._target_"]
    with signal_at(9, "Baseline"):
        assert main(["train", *words, f"cache_dir={tmp_path / 'one'}", f"hydra.run.dir={tmp_path / 'a'}"]) == 143
    assert main(["train", f"resume={tmp_path / 'a'}"]) == 0
    assert capsys.readouterr().out.count("epoch 1/2") == 1
    train(tmp_path / "b", *words, f"cache_dir={tmp_path / 'two'}")
    assert (tmp_path / "a" / "model.safetensors").read_bytes() == (tmp_path / "b" / "model.safetensors").read_bytes()
    assert paring.load(tmp_path / "a").linear.weight.equal(
        load_file(tmp_path / "a" / "model.safetensors")["linear.weight"]
    )
    for seed in (0, 1):
        assert (
            main(
                [
                    "sensitivity",
                    *words,
                    f"seed={seed}",
                    f"cache_dir={tmp_path / 'two'}",
                    f"hydra.run.dir={tmp_path / str(seed)}",
                ]
            )
            == 0
        )
        assert ("Baseline: cached" in capsys.readouterr().out) == (seed == 0)


def test_a_users_datamodule_resumes_exactly_and_leaks_no_credential(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "c0ffee" * 6 + "c0de")
    own = [
        "model._target_=networks.signal_net",
        "data._target_=samples.SignalModule",
        "data.token=hunter2hunter2",
    ]
    words = ["model=custom", "data=custom", *own, *MAIN, "baseline.epochs=5", "export.latency_seconds=0"]
    summary = train(tmp_path / "a", *words, "logger=none")
    assert summary["exported"]["accuracy"] > 0.9 and summary["test_images"] == 30
    with signal_at(8):
        assert main(["train", *words, f"hydra.run.dir={tmp_path / 'b'}"]) == 143
    assert main(["train", f"resume={tmp_path / 'b'}", *own[:2]]) == 1
    assert main(["train", f"resume={tmp_path / 'b'}", *own]) == 0
    assert_same_run(tmp_path / "a", tmp_path / "b")
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] + [
        str(capsys.readouterr()).encode()
    ]
    assert len(contents) > 20 and not any(b"hunter2" in content or b"c0ffeec0ffee" in content for content in contents)


def test_a_shrunk_model_is_a_starting_point_and_a_teacher(tmp_path, tiny):
    first = train(tmp_path / "a", *tiny, "prune=channel", "prune.allocation=sensitivity", "trainer.max_epochs=0")
    words = [
        f"weights={tmp_path / 'a' / 'model.safetensors'}",
        "distill=kd",
        f"distill.teacher={tmp_path / 'a'}",
    ]
    second = train(tmp_path / "b", *tiny, *words, "quant=qat", "quant.size_budget=0.125", "trainer.max_epochs=1")
    assert second["dense"]["macs"] == first["compressed"]["macs"] <= first["dense"]["macs"] / 2
    assert second["dense"]["accuracy"] == first["exported"]["accuracy"]
    layers = second["layers"]
    assert sum(r["weight_bits"] * r["weights"] for r in layers) <= 4 * sum(r["weights"] for r in layers)
    assert len({row["weight_bits"] for row in layers}) > 1


def test_a_saved_scan_drives_a_plan_within_a_drop(tmp_path, tiny, capsys):
    assert main(["sensitivity", *tiny, "sensitivity.kinds=unstructured", f"hydra.run.dir={tmp_path / 'scan'}"]) == 0
    words = [
        "prune=sensitive",
        "prune.max_drop=4",
        f"prune.sensitivities={tmp_path / 'scan' / 'sensitivity.json'}",
    ]
    summary = train(tmp_path / "run", *tiny, *words, "trainer.max_epochs=0")
    plan = read_json(tmp_path / "run" / "plan.json")
    assert plan["accuracy"] >= plan["baseline"] - 0.04 and 0.3 < plan["overall"] < 0.98
    assert {row["name"]: row["masked"] for row in summary["layers"]} == pytest.approx(plan["layers"], abs=0.006)
    assert "block.conv2" in capsys.readouterr().out.partition("Plan")[2]


def test_a_disagreeing_export_is_an_error_and_leaves_no_file(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.setattr(onnx_file, "deployable", lambda *_: Residual().eval())
    words = ["prune=asp", "trainer.max_epochs=0", f"cache_dir={tmp_path / 'cache'}", f"hydra.run.dir={tmp_path}"]
    assert main(["train", *tiny, *words]) == 1
    out, err = capsys.readouterr()
    assert "no file to ship" in err and "Ship" not in out and not list(tmp_path.rglob("*.onnx"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "truncated"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"\0\0\0\0\1\1", b"\1\0\0\0\1\1")),
            "damaged",
        ),
        (lambda path: torch.save({"state_dict": {}}, path), "not a Paring checkpoint"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not a Paring checkpoint"),
        (lambda path: torch.save({"paring": {"format": 2}}, path), "newer"),
    ],
)
def test_a_bad_checkpoint_is_named_as_such(tmp_path, capsys, damage, message):
    damage(shutil.copy(REPOSITORY / "tests" / "fixtures" / "format1" / "last.ckpt", tmp_path / "bad.ckpt"))
    for words in (["train", f"resume={tmp_path / 'bad.ckpt'}"], ["export", str(tmp_path / "bad.ckpt")]):
        assert main(words) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize("prune", [["prune=obs"], ["prune=channel"]], ids=str)
def test_a_model_that_writes_to_its_input_gives_the_same_run(tmp_path, tiny, prune):
    words = [*tiny, "model._target_=networks.Scaling", *prune, "quant=qat", "distill=kd", "trainer.max_steps=2"]
    pure, writing = (train(tmp_path / flag, *words, f"model.in_place={flag}") for flag in ("false", "true"))
    assert_same_run(tmp_path / "false", tmp_path / "true")
    for stage, key in [(stage, "accuracy") for stage in ("dense", "compressed")] + [("exported", "agreement")]:
        assert writing[stage][key] == pure[stage][key]


def test_the_pattern_of_the_starting_weights_survives_training_and_the_run_says_so(tmp_path, tiny, done):
    summary = train(tmp_path, *tiny, f"weights={done / 'model.safetensors'}", "quant=qat", "trainer.max_epochs=1")
    assert [fullest_group(weight) for weight in onnx_weights(tmp_path / "model.onnx")[1:]] == [2] * 4
    assert [row["pattern"] for row in summary["layers"]] == [None, *["2:4"] * 4]
    assert any("pruned already (2:4)" in warning for warning in summary["warnings"])
