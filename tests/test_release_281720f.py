"""What commit 281720f stored opens and goes on. Its files in fixtures/281720f are never made again."""

import shutil
from dataclasses import replace
from pathlib import Path

import pinned
import pytest
import torch
from language import prose
from running import read_json, train
from safetensors.torch import load_file

from paring.cli.main import main
from paring.run.storage.records import Record

FIXTURES = Path(__file__).parent / "fixtures"
TARGET = "model._target_=pinned.Narrow"
ARITHMETIC = "724c19bfb4f7e55f1836bc09740f17de6f5a5d2d4d9c4f6af1ec81f8d17dafda"


@pytest.fixture(autouse=True)
def stored(tmp_path, images, monkeypatch):
    """The runs name their data and weights by paths from this folder."""
    shutil.copytree(FIXTURES / "281720f", tmp_path, dirs_exist_ok=True)
    shutil.copy(FIXTURES / "bb41b63" / "dense.safetensors", tmp_path)
    (tmp_path / "images").symlink_to(images)
    monkeypatch.chdir(tmp_path)


def assert_as_released(path, released, tuned=()):
    """Another processor sums in another order, which moves a few weights by a level."""
    actual, expected = load_file(path), load_file(released)
    if pinned.arithmetic() == ARITHMETIC:
        assert actual.keys() == expected.keys()
        for name, weight in expected.items():  # the last bit of a tuned scale varies by processor, in that release too
            torch.testing.assert_close(actual[name], weight, rtol=3e-7 * name.endswith(tuned), atol=0)
    close = [torch.isclose(actual[name], weight, rtol=0.05, atol=0.02).flatten() for name, weight in expected.items()]
    assert torch.cat(close).float().mean() > 0.8


@pytest.mark.long
def test_a_stopped_run_ends_as_it_would_have(tmp_path):
    summary = train(tmp_path / "stopped", "resume=stopped", TARGET)
    assert summary["config"]["data"]["flip"] and summary["steps"] == read_json("finished/summary.json")["steps"]
    assert_as_released("stopped/model.safetensors", "finished/model.safetensors")


def test_a_finished_run_is_scored_and_reported(capsys):
    assert main(["eval", "finished", "data.root=images"]) == 0
    assert f"{read_json('finished/summary.json')['exported']['accuracy']:.2%}" in capsys.readouterr().out
    assert main(["report", "finished", "search", "-o", "report"]) == 0
    assert len(Path("report/results.csv").read_text().splitlines()) == 3


def test_a_stopped_language_run_goes_on_at_its_block(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # as where the fixture was made
    Path("train.txt").write_text(prose(2000, 0))
    Path("test.txt").write_text(prose(200, 1))
    assert not train(tmp_path / "language", "resume=language")["config"]["data"]["start_token"]
    assert_as_released("language/model/model.safetensors", "language-whole.safetensors", tuned="_scale")


@pytest.mark.long
def test_a_search_goes_on_and_keeps_the_users_files():
    first = read_json("search/search.json")["trials"][0]
    Path("search/best/masks.png").write_text("mine")
    assert main(["search", "resume=search", TARGET, "search.trials=2"]) == 0
    trials = read_json("search/search.json")["trials"]
    assert trials[0]["validation"]["bytes"] == first["validation"]["bytes"] and trials[1]["status"] == "finished"
    assert Path("search/best/masks.png").read_text() == "mine" and Path("search/best/summary.json").exists()


def test_the_command_that_began_a_run_keeps_the_rounding_that_it_had():
    earlier = Record.from_stored(read_json(Path("search/trials/001/run.json")))
    again = replace(earlier, config={**earlier.config, "quant": earlier.config["quant"] | {"rounding": "auto"}})
    again.follow_defaults_of(earlier)
    assert again.config["quant"]["rounding"] == "sequential"
