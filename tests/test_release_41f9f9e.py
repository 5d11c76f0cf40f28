"""What commit 41f9f9e stored opens and goes on. Its files in fixtures/41f9f9e are never made again."""

import hashlib
import shutil
from pathlib import Path

import pinned_41f9f9e as pinned
import pytest
import torch
from boxes import scenes, write_coco
from running import read_json, train
from safetensors.torch import load_file
from torch.utils._pytree import tree_map

import paring
from paring.cli.main import main
from paring.errors import ParingError

FIXTURES = Path(__file__).parent / "fixtures"
DETECTOR = ["model._target_=pinned_41f9f9e.Detector", "task.decode=pinned_41f9f9e.decode"]
QUICK = ["export.latency_seconds=0", "logger=none", "calibration.samples=8", "threads=1"]


def relocate(root, old, new):
    """Change the folder that the stored files name, and keep each folder's list of its own files true."""
    for path in [*root.rglob("*.yaml"), *root.rglob("run.json"), *root.rglob("summary.json")]:
        before = hashlib.sha256(path.read_bytes()).hexdigest()[:20]
        path.write_text(path.read_text().replace(old, new))
        after, listed = hashlib.sha256(path.read_bytes()).hexdigest()[:20], path.with_name(".paring-files.json")
        listed.write_text(listed.read_text().replace(before, after))
    for path in root.rglob("*.ckpt"):
        stored = torch.load(path)
        torch.save(tree_map(lambda value: value.replace(old, new) if isinstance(value, str) else value, stored), path)


@pytest.fixture(autouse=True)
def stored(tmp_path, images, monkeypatch):
    shutil.copytree(FIXTURES / "41f9f9e", tmp_path, dirs_exist_ok=True)
    relocate(tmp_path, "/fixture", str(tmp_path))
    shutil.copy(FIXTURES / "bb41b63" / "dense.safetensors", tmp_path)
    shutil.copytree(images, tmp_path / "images")
    monkeypatch.chdir(tmp_path)


def test_a_detector_is_scored_as_it_was_and_a_stopped_one_goes_on(tmp_path, capsys):
    write_coco(Path("scenes"), scenes((("train", 16), ("valid", 6), ("test", 6))))
    released = read_json("detector/summary.json")
    assert main(["eval", "detector", "data.root=scenes"]) == 0
    assert f"{released['exported']['score']:.2%}" in capsys.readouterr().out
    assert train(tmp_path / "stopped-detector", "resume=stopped-detector", *DETECTOR)["steps"] == released["steps"]
    weights = [load_file(f"{run}/model.safetensors") for run in ("stopped-detector", "detector")]
    torch.testing.assert_close(*weights, atol=0.01, rtol=0)


@pytest.mark.long
def test_a_sweep_keeps_its_jobs_and_ranks_them_with_a_new_one(capfd):
    words = ["model=custom", "model._target_=pinned.Narrow", "weights=dense.safetensors", "data=folder"]
    words += ["data.root=images", "prune=magnitude", "prune.sparsity=0.3,0.6,0.8", "trainer.max_epochs=0", *QUICK]
    assert main(["train", "-m", *words, "hydra.sweep.dir=sweep"]) == 0
    assert capfd.readouterr().out.count("has finished already") == 2
    assert len(Path("sweep/results.csv").read_text().splitlines()) == 4


def test_a_call_returns_its_result_only_for_the_model_that_it_was_of():
    released = read_json("compress/summary.json")
    with pytest.raises(ParingError, match="computes otherwise"):
        paring.compress(pinned.Scaled(-1.0), pinned.batches(), ["quant=ptq", *QUICK], out="compress")
    result = paring.compress(pinned.Scaled(), pinned.batches(), ["quant=ptq", *QUICK], out="compress")
    assert result.summary == released and result.model(pinned.batches()[0][0]).shape == (6, 3)


def test_a_stopped_gguf_run_goes_on_at_its_block(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    summary, released = train(tmp_path / "gguf", "resume=gguf"), read_json("gguf-whole/summary.json")
    assert summary["exported"]["perplexity"] == pytest.approx(released["exported"]["perplexity"], rel=0.02)
    assert summary["dense"]["perplexity"] == pytest.approx(released["dense"]["perplexity"], rel=1e-4)
    assert main(["eval", "gguf-whole", "data.test=train.txt", "data.test_windows=2"]) == 0
