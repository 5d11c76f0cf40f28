"""A run's README and predict.py, as a colleague without torch gets them."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from language import save_text_model, sentences, write_tables
from PIL import Image
from running import checkpoint_of, train

from paring.cli.main import main
from paring.data.images.preprocessing import Preprocessing
from paring.graph.trees import tensor_list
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


@pytest.mark.long
def test_the_script_refuses_half_of_a_pair_and_the_readme_says_how_to_give_one(tmp_path):
    rows = "".join(f"{label}\t{text}\t{text[::-1]}\n" for text, label in sentences(60))
    (tmp_path / "pairs.tsv").write_text(f"label\tquestion\tanswer\n{rows}")
    words = ["model=hf", f"model.name={save_text_model(tmp_path / 'bert')}", "data=table", "logger=none"]
    words += [f"data.root={tmp_path / 'pairs.tsv'}", "data.text=[question,answer]", "export.latency_seconds=0"]
    train(run := tmp_path / "run", *words)
    done = subprocess.run([sys.executable, run / "predict.py", "a film", "very dull"], capture_output=True, text=True)
    assert done.returncode == 1 and "with a tab between them" in done.stderr and not done.stdout
    (line,) = re.findall(r"python (predict.py .*)", (run / "README.md").read_text())
    printed = subprocess.check_output(["bash", "-c", f"{sys.executable} {line} --json"], cwd=run)
    assert json.loads(printed)["input"] == "FIRST TEXT\tSECOND TEXT"


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["quant=ptq", "quant=qat distill=kd trainer.max_epochs=1"])
def test_a_finished_checkpoint_holds_no_more_than_the_dense_weights_and_the_final_ones(tmp_path, tiny, recipe):
    train(tmp_path, *tiny, *recipe.split())
    checkpoint = checkpoint_of(tmp_path)
    large = {x.data_ptr() for x in tensor_list(checkpoint) if x.is_floating_point() and x.dim() == 4}
    convs = sum(x.dim() == 4 for x in checkpoint["paring"]["dense"]["state"].values())
    assert len(large) == 2 * convs
