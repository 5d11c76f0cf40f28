import runpy

import pytest
import torch
from running import REPOSITORY, fullest_group, onnx_weights

import paring
from paring.cli.main import main
from paring.targets.onnx.runtime import Session


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    return lambda name: runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")


def test_plain_functions(tmp_path, run_example):
    scope = run_example("plain_functions.py")
    assert [fullest_group(weight) for weight in onnx_weights(tmp_path / "classifier.onnx")] == [2, 2]
    assert (Session(tmp_path / "classifier.onnx")(scope["images"]).argmax(1) == scope["labels"]).float().mean() > 0.9
    assert scope["restored"](scope["images"]).equal(scope["model"].eval()(scope["images"]))


def test_lightning_denoiser_and_its_export(tmp_path, run_example):
    scope = run_example("lightning_denoiser.py")
    rows = paring.describe_layers(scope["model"])
    assert sum(row["masked"] * row["weights"] for row in rows) == pytest.approx(0.6 * 1440)
    assert main(["export", "denoiser.ckpt"]) == 1
    assert main(["export", "denoiser.ckpt", "model._target_=lightning_denoiser.build"]) == 0
    denoised = Session(tmp_path / "export" / "model.onnx")(scope["noisy"])
    assert (denoised - scope["clean"]).square().mean() < 0.03
    torch.testing.assert_close(denoised, scope["model"](scope["noisy"]), rtol=0, atol=0.03)
