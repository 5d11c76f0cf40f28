"""A run's README and predict.py, as a colleague without torch gets them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from language import save_text_model, write_tables
from PIL import Image
from running import train

from paring.cli.main import main
from paring.data.images.preprocessing import Preprocessing
from paring.inference import standalone

WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "paring", "transformers", "onnx"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def predicted(run, *inputs):
    command = [sys.executable, "-c", WITHOUT_TORCH, run / "predict.py", "--json", *inputs]
    return [json.loads(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines()]


@pytest.mark.long
def test_the_script_gets_the_runs_score_without_torch(tmp_path, tiny, images):
    (tmp_path / "README.md").write_text("mine")
    summary = train(tmp_path, *tiny, "quant=ptq", "quant.weight_bits=2", "quant.rounding=nearest", "data.image_size=6")
    answers = predicted(tmp_path, images / "test")
    right = [f"/{answer['label']}/" in answer["input"] for answer in answers]
    assert len(right) == 90 and np.mean(right) == pytest.approx(summary["exported"]["accuracy"])
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.long
def test_the_script_answers_for_texts_as_paring_does(tmp_path, capsys):
    words = ["model=hf", f"model.name={save_text_model(tmp_path / 'bert', steps=10)}", "data=table", "logger=none"]
    train(run := tmp_path / "run", *words, f"data.root={write_tables(tmp_path / 'data')}", "export.latency_seconds=0")
    texts = ["a very dull film", "great " * 50]
    capsys.readouterr()
    assert main(["predict", str(run), *texts, "--json"]) == 0
    expected = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for found, wanted in zip(predicted(run, *texts), expected, strict=True):
        assert (found["label"], found["probability"]) == (
            wanted["label"],
            pytest.approx(wanted["probability"], rel=1e-4),
        )
    readme = (run / "README.md").read_text()
    assert all(
        part in readme for part in ("`input_ids` is int64", "ONNX Runtime 1.", "at most 32 tokens", "Test accuracy")
    )


@pytest.mark.parametrize("mode", ["center", "squash", "border", "black"])
@pytest.mark.parametrize("changes", [{}, {"rounds_down": True, "bgr": True}, {"rounds_length": True, "channels": 1}])
def test_the_scripts_images_are_the_runs_to_the_bit(tmp_path, mode, changes):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (53, 38, 4), np.uint8)).save(path := tmp_path / "a.png")
    steps = Preprocessing((20, 20), crop_share=0.8, crop_mode=mode, **changes).resolved(None, 3)
    ((_, (found,)),) = standalone.images(str(path), {"preprocessing": steps.describe()})
    assert torch.from_numpy(found).equal(steps.plain(torch.tensor(steps.read(str(path)))[None]))
