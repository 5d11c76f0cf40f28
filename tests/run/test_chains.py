"""`start=`: a finished run, compressed further."""

import shutil

import pytest
import torch
from networks import Residual
from running import TARGET, assert_resumes, checkpoint_of, fullest_group, onnx_weights, signal_at, train, until_export

import paring
from paring.cli.main import main

pytestmark = pytest.mark.long

QUICK = [TARGET, "logger=none", "export.latency_seconds=0", "calibration.samples=64", "trainer.max_epochs=1"]


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return folder, train(folder, *tiny, "shrink=channels", "prune=asp", "trainer.max_epochs=1")


def test_a_run_goes_on_from_another_with_its_masks_and_its_dense_baseline(tmp_path, first, capsys):
    words = [f"start={first[0]}", *QUICK, "quant=qat", "distill=kd"]
    summary = train(tmp_path / "whole", *words)
    assert {k: v for k, v in summary["dense"].items() if k != "latency_ms"}.items() <= first[1]["dense"].items()
    assert summary["compressed"]["macs"] == first[1]["compressed"]["macs"] <= summary["dense"]["macs"] / 2
    assert [fullest_group(weight) for weight in onnx_weights(tmp_path / "whole" / "model.onnx")[1:]] == [2] * 4
    assert [row["pattern"] for row in summary["layers"][1:]] == ["2:4"] * 4 and not summary["warnings"]
    assert_resumes(tmp_path, words, 3, capsys)

    until_export(
        f"start={tmp_path / 'whole'}",
        *QUICK,
        "prune=magnitude",
        "prune.sparsity=0.7",
        f"hydra.run.dir={tmp_path / 'third'}",
    )
    before, after = (paring.load(folder, Residual()) for folder in (first[0], tmp_path / "third"))
    assert not after.block.conv2.mask[~before.block.conv2.mask].any() and after.fc.weight_quantizer.calibrated
    assert checkpoint_of(tmp_path / "third")["paring"]["dense"]["channels"] == []


@pytest.mark.parametrize(
    "method",
    [
        "prune=srste",
        "prune=obs prune.sparsity=0.6",
        "prune=gradual prune.regrow=true",
        "quant=ptq",
        "ema=ema quant=lsq",
    ],
)
def test_every_kind_of_method_holds_the_masks_of_its_start(tmp_path, first, capsys, method):
    words = [f"start={first[0]}", *QUICK, *method.split()]
    until_export(*words, f"hydra.run.dir={tmp_path / 'whole'}")
    before, after = (paring.load(folder, Residual()).block.conv2 for folder in (first[0], tmp_path / "whole"))
    assert not after.deployed().weight[~before.mask].any()
    assert_resumes(tmp_path, words, 2, capsys)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (QUICK[1:], f"add: {TARGET}"),
        (["model=small_cnn"], "another model"),
        ([*QUICK, "data.image_size=16"], "other preprocessing"),
        ([*QUICK, "shrink=channels"], "before adding masks"),
        ([*QUICK, "weights=w"], "cannot be used together"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(tmp_path, first, capsys, words, cause):
    assert main(["train", f"start={first[0]}", *words, f"hydra.run.dir={tmp_path}"]) == 1
    assert cause in capsys.readouterr().err


def test_an_unfinished_run_is_no_start(tmp_path, tiny, capsys):
    with signal_at(1):
        assert main(["train", *tiny, "prune=magnitude", f"hydra.run.dir={tmp_path / 'a'}"]) == 143
    assert main(["train", f"start={tmp_path / 'a'}", *QUICK, f"hydra.run.dir={tmp_path / 'b'}"]) == 1
    assert "not a finished run" in capsys.readouterr().err


def test_a_checkpoints_dense_model_cannot_name_code(tmp_path, first, capsys):
    checkpoint = checkpoint_of(first[0])
    checkpoint["paring"]["dense"]["config"] = {"model": {"kind": "custom", "_target_": "absent.Model"}}
    torch.save(checkpoint, copy := shutil.copytree(first[0], tmp_path / "copy") / "checkpoints" / "last.ckpt")
    assert main(["train", f"start={copy}", *QUICK, "distill=kd", f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert "names code to import" in capsys.readouterr().err
