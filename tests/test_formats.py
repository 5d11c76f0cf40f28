"""Files of format 1, which every later release must open. Never make them again."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from networks import Residual
from running import TARGET, read_json
from safetensors.torch import load_file

import paring
from paring.algorithms import budgets
from paring.cli.main import main
from paring.records.scans import read_table

FILES = Path(__file__).parent / "fixtures" / "format1"


def test_the_checkpoint_gives_the_outputs_that_it_gave():
    stored = load_file(FILES / "outputs.safetensors")
    difference = (paring.load(FILES / "last.ckpt", Residual())(stored["inputs"]) - stored["outputs"]).abs().amax(1)
    assert (difference > 1e-4).sum() <= 2 and difference.max() < 0.1  # another processor may round a tie otherwise


@pytest.mark.long
def test_the_checkpoint_resumes(tmp_path, images):
    assert torch.load(FILES / "last.ckpt", weights_only=True)["global_step"] == 10
    words = [
        f"resume={FILES / 'last.ckpt'}",
        TARGET,
        f"data.root={images}",
        f"cache_dir={tmp_path / 'cache'}",
    ]
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'run'}"]) == 0
    now, then = read_json(tmp_path / "run" / "summary.json"), read_json(FILES / "summary.json")
    assert now["steps"] == then["steps"]
    assert {key: now["compressed"][key] for key in then["compressed"]} == pytest.approx(then["compressed"], abs=0.012)


def test_the_summary_and_the_table(tmp_path):
    assert main(["report", str(shutil.copytree(FILES, tmp_path / "run")), "-o", str(tmp_path)]) == 0
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert float(row["accuracy"]) == read_json(FILES / "summary.json")["exported"]["accuracy"]
    table = read_table(FILES)
    ratios = budgets.ratios_for_sparsity(budgets.curves_of(table, "divergence", table["sizes"]), table["sizes"], 0.6)
    assert budgets.weighted_mean(ratios, table["sizes"]) == pytest.approx(0.6) and len(ratios) == 5
