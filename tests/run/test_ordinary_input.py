"""Runs on input as people bring it: the right result, or a message that names the cause."""

import shutil
from pathlib import Path

import pytest
import torch
from networks import Residual, settled
from running import TARGET, read_json, train, until_export
from safetensors.torch import save_file

import paring
from paring.cli.main import main
from paring.layers.accounts import clipped_shares
from paring.reports import terminal

pytestmark = pytest.mark.long

RELEASED = Path(__file__).parents[1] / "fixtures" / "bb41b63" / "exact"
SIGNALS = ["model=custom", "model._target_=networks.perceptron", "data=custom", "data._target_=samples.Labelled"]
QUICK = ["baseline.epochs=1", "trainer.max_epochs=1", "logger=none", "export.latency_seconds=0"]


def test_the_textbook_lenet(tmp_path):
    words = ["model=custom", "model._target_=networks.LeNet", "prune=asp", "quant=qat", "distill=kd", *QUICK]
    summary = train(tmp_path, *words, "trainer.max_steps=5")
    assert summary["exported"]["accuracy"] > 0.6 and summary["exported"]["agreement"] > 0.99


def test_a_last_batch_of_one_trains(tmp_path):
    until_export(*SIGNALS, *QUICK, "prune=asp", "quant=qat", f"hydra.run.dir={tmp_path}")
    assert torch.load(tmp_path / "checkpoints" / "last.ckpt")["global_step"] == 5


@pytest.mark.parametrize("words", [["data.num_classes=3"], ["model.num_classes=3"]])
def test_labels_that_count_from_one_are_named(tmp_path, capsys, words):
    assert main(["train", *SIGNALS, *QUICK, "data.first=1", *words, f"hydra.run.dir={tmp_path}"]) == 1
    assert "count from 1" in capsys.readouterr().err


def test_the_working_folder_as_the_root_and_the_classes_on_show(tmp_path, tiny, images, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(images / "train", tmp_path / "here"))
    monkeypatch.delenv("PARING_CACHE")
    until_export(*tiny, "data.root=.", "hydra.run.dir=earlier/run")
    summary = train(Path("outputs/run"), *tiny, "data.root=.")
    assert summary["classes"] == ["blue", "green", "red"] and summary["class_counts"]["test"] == [4] * 3
    assert "96 train, 12 val, 12 test, in 3 classes: blue (32/4/4), green" in capsys.readouterr().out
    assert not summary["warnings"]


@pytest.mark.parametrize(
    ("names", "words", "cause"),
    [
        (("8", "9", "10"), [], "sorted as text"),
        (("blue", "verde", "red"), [], "steadily predict"),
        (("blue", "green", "red"), ["data.mean=[125.3,123,113.9]"], "no better than chance"),
        (("8", "9", "10"), ["data.classes=[8,9,10]"], None),
    ],
)
def test_weights_that_do_not_fit_the_data_draw_a_warning(tmp_path, tiny, images, capsys, names, words, cause):
    root = shutil.copytree(images, tmp_path / "images")
    for split in root.iterdir():
        for old, new in zip(("blue", "green", "red"), names, strict=True):
            (split / old).rename(split / new)
    until_export(*tiny, f"data.root={root}", *words, f"hydra.run.dir={tmp_path / 'run'}")
    message = capsys.readouterr().err
    assert not message if cause is None else cause in message and "Likely causes" in message


@pytest.mark.parametrize(
    "words", [["optim.lr=1000"], ["optim.lr=1e15", "trainer.max_steps=1", "trainer.limit_val_batches=0"]]
)
def test_a_diverged_run_is_called_that_and_is_not_safe_or_worth_resuming(tmp_path, tiny, capsys, words):
    status = main(["train", *tiny, "prune=magnitude", *words, f"hydra.run.dir={tmp_path}"])
    out, err = capsys.readouterr()
    assert ("has diverged" if status else "no better than chance") in err and "safe" not in err and "resume=" not in out
    assert status or "no better than chance" in read_json(tmp_path / "summary.json")["warnings"][0]


def test_weights_that_blew_up_behind_their_quantizers_are_noticed():
    model, x = settled(Residual()), torch.randn(8, 3, 8, 8)
    paring.quantize(model)
    paring.calibrate(model, [x])
    assert max(clipped_shares(model, x).values()) == 0
    model.stem[0].weight.data *= 100
    assert max(clipped_shares(model, x).values()) > 0.4  # the half that the ReLU lets through


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_export_replaces_its_own_files_and_no_others(tmp_path, capsys, name):
    words = ["export", str(RELEASED), "model._target_=pinned.Narrow", "-o", str(tmp_path)]
    assert main(words) == 0 and main(words) == 0
    if name == "model.onnx":
        torch.onnx.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),), tmp_path / name, dynamo=False)
    else:
        save_file(Residual().state_dict(), tmp_path / name)
    before = (tmp_path / name).read_bytes()
    assert main(words) == 1 and "not Paring's" in capsys.readouterr().err and (tmp_path / name).read_bytes() == before


def test_a_run_that_is_tried_again_spares_what_was_put_in_its_folder_since(tmp_path, tiny):
    assert main(["train", *tiny, "model._target_=networks.missing", f"hydra.run.dir={tmp_path}"]) == 1
    (tmp_path / "model.safetensors").write_text("mine")
    assert main(["train", *tiny, TARGET, f"hydra.run.dir={tmp_path}"]) == 1
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_narrow_terminal_folds_a_tables_text_but_not_its_numbers(capsys, monkeypatch):
    monkeypatch.setattr(terminal._OUT, "_width", 40)
    terminal.show_table(["", "Dense", "Compressed"], [["Multiplications and additions", *["68,853,694,464"] * 2]])
    assert capsys.readouterr().out.count("68,853,694,464") == 2


def test_weights_that_are_clearly_for_another_normalisation_are_refused(tmp_path, images, capsys):
    """They tell the colours apart only for pixels from 0 to 1."""
    weight, bias = torch.tensor([[0.0, -1, 1], [0, 1, -1], [0, -50, -50]]), torch.tensor([0, 0, 43.5])
    save_file({"2.weight": weight, "2.bias": bias}, tmp_path / "weights.safetensors")
    words = ["model=custom", "model._target_=networks.colour_meter", f"weights={tmp_path / 'weights.safetensors'}"]
    words += ["data=folder", f"data.root={images}", "logger=none", "export.latency_seconds=0", "trainer.max_epochs=0"]
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'assumed'}"]) == 1
    assert "better with data.mean=[0.0,0.0,0.0] data.std=[1.0,1.0,1.0]" in capsys.readouterr().err
    assert train(tmp_path / "told", *words, "data.mean=[0,0,0]", "data.std=[1,1,1]")["dense"]["score"] > 0.95
