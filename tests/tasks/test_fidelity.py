"""`task=fidelity`: no labels."""

import shutil
from pathlib import Path

import cases
import pytest
import torch
import yaml
from networks import Residual, settled
from running import train
from torch import nn

import paring
from paring.cli.main import main
from paring.graph.trees import Targets
from paring.tasks.imitation.outputs import parts_of, suitable_metric
from paring.tasks.imitation.scorer import ImitationScorer


def detections(count=16):
    return torch.cat([300 * torch.rand(count, 4, 5, 5), torch.rand(count, 6, 5, 5)], 1)


@pytest.mark.parametrize("joined", [True, False])
def test_boxes_do_not_drown_scores(joined):
    def arranged(y):
        return [y] if joined else [y[:, :4], y[:, 4:]]

    dense = detections()
    task, losses = ImitationScorer("signal", parts_of([arranged(dense)], "signal")), []
    for part in (slice(4), slice(4, None)):
        output = dense.clone()
        output[:, part] += 0.1 * dense[:, part].std()
        losses.append(float(task.loss(arranged(output), Targets(arranged(dense), 16))))
    assert losses == pytest.approx([0.005, 0.005], rel=0.01)


@pytest.mark.parametrize(
    ("model", "metric"),
    [
        (nn.Linear(8, 10), "top_class"),
        (nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)), "cosine"),
        (nn.Linear(8, 1), "signal"),
        (nn.Sequential(nn.Linear(8, 48), nn.Unflatten(1, (3, 4, 4))), "signal"),
    ],
)
def test_the_measure_suits_the_output(model, metric):
    x = torch.randn(64, 8)
    assert suitable_metric(model, x, model(x), [model(x).detach()], 0) == metric


@pytest.mark.long
def test_a_plain_folder_of_images_is_scanned_and_distilled(tmp_path, tiny, images):
    (root := tmp_path / "photos").mkdir()
    for index, path in enumerate(sorted(images.glob("train/*/*"))):
        shutil.copy(path, root / f"{index}{path.suffix}")
    words = [*tiny, f"data.root={root}", "+model.num_classes=3"]
    summary = train(tmp_path / "run", *words, "prune=asp", "quant=qat", "trainer.max_epochs=3")
    assert summary["metric"]["name"] == "top_class" and summary["dense"]["score"] == 1 and summary["steps"] > 0
    assert summary["exported"]["score"] > 0.8 and summary["exported"]["divergence"] > 0
    assert main(["sensitivity", *words, "sensitivity.kinds=[bits]", f"hydra.run.dir={tmp_path / 'scan'}"]) == 0


@pytest.mark.long
@pytest.mark.parametrize("rate", ["", "optim.lr=0.3"])
def test_training_in_int8_starts_from_ptq_and_never_ships_worse(tmp_path, rate):
    model, x = settled(Residual()), torch.randn(200, 3, 8, 8)
    quiet = "logger=none export.latency_seconds=0 quant.weight_bits=4"
    after, trained = (
        paring.compress(model, x, f"{quiet} {recipe}", out=tmp_path / recipe[6:9])
        for recipe in ("quant=ptq", f"quant=qat task.metric=signal task=fidelity {rate}" if rate else "quant=qat")
    )
    assert trained.summary["config"]["optim"]["lr"] == (0.3 if rate else 1e-5)
    errors = [(result.model(x) - model(x)).norm() for result in (trained, after)]
    assert errors[0] < 1.05 * errors[1]


@pytest.mark.parametrize("spreads", [(0.3, 0.3), (0.3, 3.0)])
def test_outputs_that_ignore_the_input_keep_no_signal_however_far_apart_their_means_lie(spreads):
    dense = torch.tensor([48.0, 2.0]) + torch.tensor(spreads) * torch.randn(500, 2)
    task = ImitationScorer("signal", parts_of([[dense]], "signal"))
    assert float(task.imitation(dense.mean(0).expand_as(dense), dense)) == pytest.approx(1, abs=1e-3)


def test_data_without_labels_gets_the_defaults_of_its_task(tmp_path, capsys):
    case = cases.embedding(tmp_path)
    shutil.copytree(Path(cases.fidelity(tmp_path / "images").inputs[0]).parent, tmp_path / "plain")
    for words, task in ((case.words, "embedding"), (["data=folder", f"data.root={tmp_path / 'plain'}"], "fidelity")):
        capsys.readouterr()
        assert (
            main(["train", *(word for word in words if not word.startswith("task=")), "quant=qat", "--cfg", "job"]) == 0
        )
        config = yaml.safe_load(capsys.readouterr().out)
        assert (config["task"]["kind"], config["optim"]["lr"]) == (task, 1e-5)
