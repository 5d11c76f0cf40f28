"""What the user sets is what runs, only a good file is named, and nothing of theirs is lost or leaves."""

import json
import re
import shlex
import shutil
import socket
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from running import (
    checkpoint_of,
    config_of,
    read_json,
    signal_at,
    train,
    until_export,
    wandb_history,
    wandb_runs,
)

import paring
from paring.cli.main import main
from paring.data.splits import complete_splits
from paring.recipes.job_names import job_folder_name
from paring.records.metrics import Metric
from paring.reports import wandb_run
from paring.reports.verdict import show_summary
from paring.run.launch import cause_of
from paring.run.processes.launchers import Launch
from paring.run.shipping.objections import reasons_not_to_ship
from paring.run.storage.records import Record
from paring.run.storage.sharing import redacted_overrides
from paring.system.manifest import Manifest
from paring.targets.onnx.backend import OnnxBackend
from paring.targets.timing import Timing

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")
HF = ["model=hf", "model.name=some/model"]


def experiment(folder, text):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return str(folder)


def test_a_value_in_a_file_is_kept_although_it_equals_the_general_default(tmp_path):
    folder = experiment(tmp_path, "optim:\n  lr: 3e-4\nbaseline:\n  epochs: 8\n")
    own, usual = config_of(*HF, "experiment=mine", config_dir=folder), config_of(*HF)
    assert (own["optim"]["lr"], own["model"]["head"]) == (3e-4, "new")
    assert (usual["optim"]["lr"], usual["model"]["head"]) == (3e-5, "auto")


@pytest.mark.parametrize(
    "words", ["quant=qat", "data=text data.train=a data.test=b quant=ptq", "quant=ptq target=cuda"]
)
@pytest.mark.long
def test_the_printed_config_is_the_one_that_runs(tmp_path, capsys, words):
    assert main(["train", *HF, *words.split(), "--cfg", "job"]) == 0
    (tmp_path / "config.yaml").write_text(printed := capsys.readouterr().out)
    assert yaml.safe_load(printed)["optim"]["lr"] == 3e-5
    assert main(["train", "--config-dir", str(tmp_path), "--config-name", "config", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out) == yaml.safe_load(printed)


LANGUAGE = "model=hf model.name=x data=text data.train=a data.test=b"


@pytest.mark.parametrize(
    "words",
    [
        "prune=obs blocks.solver=sparsegpt",
        f"{LANGUAGE} prune=obs trainer.max_epochs=1 blocks.solver=sparsegpt",
        f"{LANGUAGE} quant=ptq blocks.solver=sparsegpt",
        f"{LANGUAGE} quant=ptq quant.bias_correction=false",
        f"{LANGUAGE} quant=ptq quant.percentile=99",
        f"{LANGUAGE} prune=obs prune.positions=100",
        f"{LANGUAGE} prune=obs prune.refit_dense={not config_of('prune=obs')['prune']['refit_dense']}",
        "quant=ptq optim.lr=0.1",
        "target=cuda quant=ptq quant.float_layers=2",
        "quant=ptq trainer.gradient_clip_val=1",
        f"{LANGUAGE} quant=ptq export.smallest=true",
        "prune=asp scheduler._target_=torch.optim.lr_scheduler.ConstantLR optim.warmup=0.2",
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(tmp_path, capsys, words):
    assert main(["train", *words.split(), f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert f"{words.split()[-1].partition('=')[0]} would have no effect" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_best_epoch_ships(tmp_path, tiny):
    words = ["prune=asp", "checkpoint.patience=9", "trainer.max_epochs=3", "+callbacks.spoil._target_=ideas.Spoiling"]
    summary = train(tmp_path, *tiny, *words)
    assert not checkpoint_of(tmp_path)["state_dict"]["model.fc.weight"].any() and summary["exported"]["score"] > 0.9
    assert summary["validation"]["exported"] == max(
        row.get("val/accuracy", 0) for row in read_json(tmp_path / "history.json")
    )


def timed_as(monkeypatch, *rounds):
    monkeypatch.setattr(
        OnnxBackend, "time", lambda _, paths, *a, **k: [Timing([1.0] * 4), *[Timing([*rounds])] * (len(paths) - 1)]
    )


@pytest.mark.long
def test_a_slower_file_that_is_no_smaller_is_not_named_and_noise_is_no_gain(tmp_path, tiny, monkeypatch, capsys):
    timed_as(monkeypatch, 1.2, 1.3, 1.2, 1.3)
    summary = train(tmp_path / "a", *tiny, "prune=magnitude", "prune.sparsity=0.05", "trainer.max_epochs=0")
    out = capsys.readouterr().out
    assert "Not worth shipping: the file is slower than the dense one, and no smaller" in out and "Ship " not in out
    assert summary["objections"] and "Not worth shipping" in (tmp_path / "a/report.html").read_text()
    timed_as(monkeypatch, 0.8, 0.84, 0.84, 1.2)
    train(tmp_path / "b", *tiny, "quant=ptq")
    assert "no faster" in (out := capsys.readouterr().out) and "Ship " in out


@pytest.mark.long
def test_a_baseline_at_chance_gets_the_headline(tmp_path, tiny, capsys):
    train(tmp_path, *tiny, "weights=null", "baseline.epochs=0")
    assert "Not worth shipping: the dense baseline scores no better than chance" in capsys.readouterr().out


@pytest.mark.parametrize(("score", "skills", "objected"), [(0.353, (0.85, -0.66), True), (0.12, (0.85, 0.81), False)])
def test_an_error_beyond_a_constants_has_lost_the_score(score, skills, objected):
    metric, sizes = Metric("rmse", False, 1.0), {"bytes": 9, "macs": 1}
    stages = {"dense": {"score": 0.107, **sizes}, "compressed": sizes, "exported": {"score": score, "bytes": 1}}
    assert (
        bool(reasons_not_to_ship({**stages, "metric": metric.stored(), "coverage": {"compressed": 1}}, skills))
        == objected
    )
    assert metric.usual_tolerance(0.107) == 0.0021 and Metric("f1", True).usual_tolerance(0.4) == 1


@pytest.mark.parametrize(("words", "name"), [([], "model.onnx"), (["export.smallest=true"], "model.packed.onnx")])
@pytest.mark.long
def test_a_packed_file_that_takes_much_memory_to_load_ships_only_for_size(
    tmp_path, tiny, monkeypatch, capsys, words, name
):
    monkeypatch.setattr(
        OnnxBackend, "load_cost", lambda _, path: {"load_bytes": 1e7 * len(path.suffixes), "load_ms": 5}
    )
    summary = train(tmp_path, *tiny, "prune=asp", "trainer.max_epochs=0", *words)
    assert summary["file"]["name"] == name and summary["file"]["bytes"] == (tmp_path / name).stat().st_size
    assert "model.packed.onnx takes 20 MB and 5 ms" in capsys.readouterr().out


@pytest.mark.long
def test_eval_on_the_runs_own_data_scores_its_test_split(tmp_path, tiny, images, capsys):
    for name, root in (("split", images), ("unsplit", images / "train")):
        summary = train(tmp_path / name, *tiny, f"data.root={root}")
        assert summary["exported"]["load_bytes"] > 0
        for given in (root, shutil.copytree(root, tmp_path / f"{name} copy")):
            capsys.readouterr()
            assert main(["eval", str(tmp_path / name), f"data.root={given}", "--json"]) == 0
            found = json.loads(capsys.readouterr().out)
            assert (found["samples"], found["score"]) == (summary["test_images"], summary["exported"]["score"])


def test_validation_from_the_test_split_shares_no_sample_with_it_or_with_train():
    splits, labels = {"train": torch.arange(20), "val": torch.arange(20, 40)}, torch.arange(40) % 2
    assert not complete_splits(splits, labels, val_share=0.1, test_share=0.1, seed=0, noun="rows", val_from="test")
    assert (
        sorted([*splits["val"].tolist(), *splits["test"].tolist()]) == list(range(20, 40))
        and len(splits["train"]) == 20
    )
    assert labels[splits["val"]].sum() == labels[splits["test"]].sum() == 5


def stopped(folder, words, capsys):
    """The words that the run prints for going on."""
    with signal_at(3):
        assert main(["train", *words, f"hydra.run.dir={folder}"]) == 143
    return shlex.split(capsys.readouterr().out.rpartition("To go on: paring train ")[2].splitlines()[0])


@pytest.mark.long
def test_a_resume_keeps_the_dynamic_axes_and_spares_the_users_files(tmp_path, tiny, capsys):
    again = stopped(tmp_path, [*tiny, "prune=asp", "export.dynamic_axes={input:{2:height,3:width}}"], capsys)
    for name in ("model.onnx", "report.html"):
        (tmp_path / name).write_text("mine")
        assert main(["train", *again]) == 1 and f"{name} exists and is not Paring's" in capsys.readouterr().err
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
    (tmp_path / "masks.png").write_text("my own picture")
    assert main(["train", *again]) == 0 and (tmp_path / "masks.png").read_text() == "my own picture"
    assert b64encode(b"my own picture").decode() not in (tmp_path / "report.html").read_text()
    assert read_json(tmp_path / "summary.json")["file"]["axes"] == {"input": {"2": 0, "3": 0}}


def test_the_manifest_disowns_a_file_that_the_user_has_changed(tmp_path):
    Manifest(tmp_path).claim(["a.txt"])
    for text in ("first", "second"):
        paring.system.files.write_text(tmp_path / "a.txt", text)
    (tmp_path / "a.txt").write_text("edited")
    with pytest.raises(paring.ParingError, match="not Paring's"):
        paring.system.files.write_text(tmp_path / "a.txt", "third")
    Manifest(tmp_path).remove(["a.txt"])
    assert (tmp_path / "a.txt").read_text() == "edited"


SECRETS = {
    "accessToken": "sEcReT1",
    "db_pass": "sEcReT2",
    "auth": "sEcReT3",
    "dsn": "'Uid=me;Pwd=sEcReT4'",
    "word": "sEcReT5",
    "root": "sEcReT6",
}
OWN = ["model=custom", "model._target_=networks.signal_net", "data=custom", "data._target_=samples.Connected"]
OWN += [*(f"data.{key}={value}" for key, value in SECRETS.items()), "baseline.epochs=1", "export.latency_seconds=0"]


@pytest.mark.long
def test_text_for_the_users_own_code_reaches_no_file_of_the_run_and_no_samples_or_weights_leave(tmp_path, capsys):
    train(tmp_path, *OWN, "quant=ptq", "data.flavour=mild", "share=[data.flavour]")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"sEcReT" in path.read_bytes()] and "sEcReT" not in str(capsys.readouterr())
    assert "data.flavour=mild" in (tmp_path / "results.csv").read_text()
    (run,) = wandb_runs(tmp_path)
    assert "model" not in [artifact["type"] for artifact in run["artifact"]] and any(
        "val/accuracy" in row for row in wandb_history(run)
    )


def test_such_a_run_resumes_without_the_text_being_typed_again_unless_it_is_a_known_credential(tmp_path, capsys):
    words = [word for word in OWN if not word.startswith(("data.accessToken", "data.db_pass", "data.auth", "data.dsn"))]
    again = stopped(tmp_path, [*words, "prune=magnitude", "logger=none", "data.password=x"], capsys)
    assert "data.password=..." in again and not any("word=" in word and "password" not in word for word in again)
    until_export(*(word.replace("...", "x") for word in again))


@pytest.mark.long
def test_a_repeated_sweep_keeps_private_text_out_of_hydras_own_file(tmp_path):
    for _ in range(3):
        assert main(["train", "-m", *OWN, "prune=magnitude", "prune.sparsity=7", f"hydra.sweep.dir={tmp_path}"]) == 1
        assert "sEcReT" not in (tmp_path / "multirun.yaml").read_text() and Manifest(tmp_path).owns("multirun.yaml")


def test_a_swept_value_names_its_job_and_another_does_not():
    assert "sEcReT" not in job_folder_name(["++data.word=sEcReT", "seed=1"])
    assert "mild" in job_folder_name(["++data.flavour=mild", "++share=[data.flavour]"])


def test_no_credential_crosses_the_store_between_ranks():
    launch = Launch(0, 1, 1)
    launch.store = torch.distributed.HashStore()
    launch.announce(Record("train", config_of(*OWN), OWN))
    assert b"samples.Connected" in (sent := launch.store.get("order")) and b"sEcReT" not in sent


def test_a_server_that_does_not_answer_is_noticed_at_once(monkeypatch):
    class Quiet(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.handle_request).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        assert wandb_run.server_answers()
    monkeypatch.setattr(wandb_run, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert not wandb_run.server_answers()


def test_the_cache_is_trimmed_whatever_the_data(tmp_path):
    (old := tmp_path / f"images-{'a' * 12}-0.npz").write_bytes(bytes(2**21))
    until_export(*OWN, "logger=none", f"cache_dir={tmp_path}", "cache_mb=1", f"hydra.run.dir={tmp_path / 'run'}")
    assert not old.exists()


def test_a_string_of_digits_is_text_and_a_list_of_numbers_is_not():
    words = ["+data.card=48151623424-1111", "+data.sizes=[1, 2.5e-3]", "+data.width=8,16"]
    assert [word == shown for word, shown in zip(words, redacted_overrides(words), strict=True)] == [False, True, True]


def test_the_closing_table_has_the_score_the_size_that_ships_and_the_speed(capsys):
    summary = read_json(Path(__file__).parents[1] / "fixtures/281720f/search/best/summary.json")
    show_summary(summary)
    table = capsys.readouterr().out.partition("The 95%")[0]
    assert [line.split()[0] for line in table.splitlines() if re.search(r"\d", line)] == ["Test", "File", "Latency"]
    assert f"{summary['exported']['bytes']:,}" in table


def test_a_failures_cause_hides_the_text_that_was_given_to_the_users_model():
    config = config_of("model=custom", "model._target_=mine.build", "model.variant=hunter2")
    assert cause_of(KeyError("hunter2"), Record("train", config, [])) == "KeyError: 'REDACTED'"
