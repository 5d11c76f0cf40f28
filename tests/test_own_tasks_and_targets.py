"""A user's own task or target works through every command, as the examples show."""

import ast
import dataclasses
import json

import numpy as np
import pytest
import torch
from running import example_plugins, read_json, train
from torch import nn
from torch.utils.data import TensorDataset

import paring
from paring.cli.main import main
from paring.config.defaults import ROOT

EXAMPLES = {"own_task": "task=ordinal", "own_target": "target=torch_cpu"}
each_example = pytest.mark.parametrize("module", EXAMPLES)


@pytest.fixture(autouse=True)
def importable():
    with example_plugins():
        yield


def words_of(module):
    return [f"plugins=[{module}]", EXAMPLES[module]]


def printed(capsys, *words):
    capsys.readouterr()
    assert main(list(map(str, words))) == 0
    return json.loads(capsys.readouterr().out.splitlines()[0])


@each_example
def test_an_example_is_short_and_uses_public_names_only(module):
    source = (ROOT / "examples" / f"{module}.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "paring"}
    assert len(source.splitlines()) <= 100 and used <= set(paring.__all__)
    assert "from paring" not in source and "import paring." not in source


@each_example
def test_eval_and_predict_open_the_file_of_a_run(tiny, images, tmp_path, capsys, module):
    summary = train(tmp_path, *tiny, *words_of(module), "prune=magnitude", "quant=ptq", "trainer.max_epochs=0")
    plugins, image = words_of(module)[0], next((images / "test").glob("*/*"))
    scored = printed(capsys, "eval", tmp_path, f"data.root={images}", plugins, "--json")
    assert scored["score"] == pytest.approx(summary["exported"]["score"]) and scored["samples"] == 90
    assert scored["metric"] == ("mean_distance" if module == "own_task" else "accuracy")
    assert printed(capsys, "predict", tmp_path, image, plugins, "--json")["label"] in summary["classes"]
    assert summary["exported"]["sparsity"] >= 0.4 and summary["exported"]["agreement"] > 0.95


def test_a_file_never_imports_the_module_of_its_task_or_its_target(tiny, images, tmp_path, capsys):
    image = next((images / "test").glob("*/*"))
    for module in EXAMPLES:
        with example_plugins():
            train(tmp_path / module, *tiny, *words_of(module))
    assert len(printed(capsys, "predict", tmp_path / "own_task", image, "--json")["value"]) == 3
    assert main(["eval", str(tmp_path / "own_task"), f"data.root={images}"]) == 1
    assert main(["predict", str(tmp_path / "own_target"), str(image)]) == 1
    assert capsys.readouterr().err.count("plugins") >= 2
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "both.html")]) == 0


def graded():
    x = torch.randn(200, 8)
    grades = torch.bucketize(x.sum(1), torch.tensor([-2.0, 0.0, 2.0]))
    return nn.Sequential(nn.Sequential(nn.Linear(8, 32), nn.ReLU()), nn.Sequential(nn.Linear(32, 4))), TensorDataset(
        x, grades
    )


@each_example
def test_compress_takes_it(tmp_path, module):
    model, data = graded()
    recipe = [*words_of(module), "prune=magnitude", "trainer.max_steps=3", "export.latency_seconds=0", "logger=none"]
    result = paring.compress(model, data, recipe, test=data, out=tmp_path)
    x, grades = data.tensors
    predicted = result.model(x).argmax(1)
    if module == "own_task":
        expected = (predicted - grades).abs().float().mean()
    else:
        expected = (torch.export.load(result.path).module()(x)[0].argmax(1) == grades).float().mean()
    assert result.summary["exported"]["score"] == pytest.approx(float(expected))


@each_example
@pytest.mark.long
def test_a_search_takes_it(tiny, tmp_path, module):
    limits = ["search.goal=size", "search.trials=2", "search.max_drop=50", "search.max_epochs=1"]
    assert main(["search", *tiny, *words_of(module), *limits, f"hydra.run.dir={tmp_path}"]) == 0
    assert {trial["status"] for trial in read_json(tmp_path / "search.json")["trials"]} == {"finished"}
    assert (tmp_path / "best" / read_json(tmp_path / "best" / "summary.json")["file"]["name"]).is_file()


def test_a_target_whose_file_is_wrong_ships_nothing(tmp_path, monkeypatch):
    import own_target

    run = own_target.Program.run
    monkeypatch.setattr(own_target.Program, "run", lambda self, feed: [2 * y for y in run(self, feed)])
    with pytest.raises(paring.ParingError, match=r"no file to ship, since the file is 100\.0% off"):
        paring.compress(*graded(), "target=torch_cpu prune=magnitude logger=none", out=tmp_path)
    assert not list(tmp_path.glob("*.pt2"))


def test_a_method_is_refused_by_what_the_target_lacks(tiny, tmp_path, capsys):
    import own_target

    supports = ("graph", "whole model")
    paring.register(paring.Target("fixed", "Fixed", own_target.TorchCpu, "model.pt2", "", (), (), supports=supports))
    assert main(["train", *tiny, "target=fixed", "shrink=channels", f"hydra.run.dir={tmp_path}"]) == 1
    assert "shrink=channels needs layers or inputs of other sizes, which target=fixed lacks" in capsys.readouterr().err


class InTwoHalves(paring.TaskHandler):
    """Stands for a model with an encoder and a decoder."""

    def scorer(self, settings, classes, label_smoothing):
        return paring.CustomTask(nn.functional.cross_entropy)

    def graphs(self, config, data, model, options):
        encoder, decoder, x = paring.submodel(model, "0"), paring.submodel(model, "1"), data.typical[:1]
        with torch.no_grad():
            states = encoder(x)
        return {
            "encoder": paring.Graph(encoder, x, options),
            "decoder": paring.Graph(decoder, states, dataclasses.replace(options, samples=())),
        }

    def answer(self, runners, inputs):
        return runners["decoder"].predict(runners["encoder"](inputs))


@pytest.mark.parametrize("target", ["cpu", "torch_cpu"])
def test_a_task_of_two_graphs_gets_a_file_for_each(tmp_path, capsys, target):
    paring.register(paring.Task("halves", InTwoHalves))
    (dense, data), out = graded(), tmp_path / "run"
    recipe = (
        f"plugins=[own_target] target={target} prune=magnitude trainer.max_steps=2 export.latency_seconds=0 logger=none"
    )
    result = paring.compress(dense, data, recipe, task="halves", test=data, out=out)
    model, suffix, (x, grades) = result.model, result.path.suffix, data.tensors
    assert result.summary["exported"]["bytes"] == sum(
        (out / f"{n}{suffix}").stat().st_size for n in ("encoder", "decoder")
    )
    with torch.no_grad():
        assert result.summary["exported"]["score"] == pytest.approx(
            float(nn.functional.cross_entropy(model(x), grades)), 1e-4
        )
        np.save(tmp_path / "sample.npy", x[0].numpy())
        assert printed(capsys, "predict", out, tmp_path / "sample.npy", "--json")["label"] == str(
            int(model(x[:1]).argmax())
        )
