"""The labels and the samples that are passed to `paring.compress`: each is read as it is meant, or the call stops."""

import json
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from running import build_task, config_of, workload_of
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics.functional.classification import binary_auroc, binary_jaccard_index

import paring
from paring.cli.main import main
from paring.errors import ParingError
from paring.inference.standalone import class_answer
from paring.run.given import GivenSource
from paring.scoring.scorer import evaluate
from paring.scoring.sigmoids import gives_probabilities
from paring.sources.objects import Objects

QUICK = "export.latency_seconds=0 logger=none calibration.samples=64"


def picker(outputs, gain=8.0):
    """A model whose logits are the first of its 16 inputs, times `gain`."""
    model = nn.Sequential(nn.Linear(16, outputs, bias=False))
    model[0].weight.data = gain * torch.eye(outputs, 16)
    return model


def given(model, data, *words, **keywords):
    workload = workload_of(model, data, *words, **keywords)
    workload.data.task = {"kind": workload.handler.task.name, **workload.data.task}
    return workload.data


def score_of(model, data):
    task = build_task(data.task, data.classes)
    inputs, targets = zip(*data.evaluation("test"), strict=True)
    return evaluate(task, map(model, inputs), targets)


FORMS = {
    "a column": lambda y: y[:, None],
    "floats": lambda y: y.float(),
    "a column of floats": lambda y: y[:, None].double(),
    "one-hot": lambda y: F.one_hot(y),
    "one-hot floats": lambda y: F.one_hot(y).float(),
    "smoothed": lambda y: F.one_hot(y) * 0.9 + 0.025,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_of_class_labels_is_the_same_data(form):
    x, y = torch.randn(200, 16), torch.arange(200) % 4
    data = given(picker(4), TensorDataset(x, FORMS[form](y)))
    assert data.task == {"kind": "classification"}
    assert data.fingerprint == given(picker(4), TensorDataset(x, y)).fingerprint


def test_a_label_of_minus_100_is_neither_scored_nor_trained_on():
    x = torch.randn(200, 16)
    y = x[:, :4].argmax(1).masked_fill(torch.arange(200) % 2 == 0, -100)
    data = given(model := picker(4), TensorDataset(x, y), test=TensorDataset(x, y))
    scores = score_of(model, data)
    assert (scores["accuracy"], scores["count"]) == (1, 100)
    assert build_task(data.task, data.classes).loss(model(x), y).item() == pytest.approx(scores["loss"])


def test_a_taggers_batches_are_scored_by_their_entities():
    model, tokens = nn.Embedding.from_pretrained(torch.eye(3)), torch.randint(3, (60, 7))
    model.config = types.SimpleNamespace(id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    labels = tokens.masked_fill(torch.arange(7) == 0, -100)
    data = given(
        model, [{"input": part, "labels": own} for part, own in zip(tokens.split(6), labels.split(6), strict=True)]
    )
    scores = score_of(model, data)
    assert (scores["entity_f1"], scores["count"]) == (1, 36)


@pytest.mark.parametrize(
    ("outputs", "labels", "cause"),
    [
        (4, lambda n: n % 4 + 1, "count from 1"),
        (4, lambda n: n % 4 - 1, "class indices from 0"),
        (4, lambda n: n / 7, "no classes, masks or values"),
        (4, lambda n: torch.stack([n, n], 1), "task='fidelity'"),
        (1, lambda n: n % 2 * 2 - 1, "Make them 0 and 1"),
    ],
)
def test_labels_that_fit_no_task_stop_the_call_unless_it_asks_for_fidelity(outputs, labels, cause):
    data = TensorDataset(torch.randn(200, 16), labels(torch.arange(200)))
    with pytest.raises(ParingError, match=cause):
        given(picker(outputs), data)
    assert given(picker(outputs), data, "task=fidelity").task["kind"] == "fidelity"


def test_inputs_without_labels_does_not_drop_them():
    with pytest.raises(ParingError, match="without `labels`"):
        given(picker(4), TensorDataset(torch.randn(64, 16), torch.arange(64) % 4), inputs=lambda batch: batch[0])


def test_outputs_near_labels_of_0_and_1_have_two_readings():
    x = torch.randn(64, 16)
    with pytest.raises(ParingError, match=r"task=binary.*task=regression"):
        given(picker(1, gain=0.1), TensorDataset(x, (x[:, :1] > 0).float()))


def test_logits_that_lie_from_0_to_1_by_chance_are_no_probabilities():
    x, model = torch.rand(32, 16), picker(1, gain=1)
    assert not gives_probabilities(model, x) and gives_probabilities(nn.Sequential(model, nn.Sigmoid()), x)


@pytest.mark.parametrize("probabilities", [False, True])
def test_the_binary_scores_are_torchmetrics_own(probabilities):
    logits = 3 * torch.randn(40, 1, 6, 6)
    labels = (logits + 3 * torch.randn_like(logits) > 0).long()
    task = build_task({"kind": "binary", "metric": "iou", "probabilities": probabilities}, ["0"])
    target = labels.masked_fill(torch.rand_like(logits) < 0.2, -1)
    scores = evaluate(task, (logits.sigmoid() if probabilities else logits).split(7), target.float().split(7))
    chances, labels = logits[target >= 0].sigmoid(), labels[target >= 0]
    assert scores["auc"] == pytest.approx(float(binary_auroc(chances, labels)), abs=1e-4)
    assert scores["iou"] == pytest.approx(float(binary_jaccard_index(chances, labels)))
    assert scores["accuracy"] == pytest.approx(float(((chances > 0.5) == labels).float().mean()))
    assert scores["loss"] == pytest.approx(float(F.binary_cross_entropy(chances, labels.float())), rel=1e-3)


def test_a_softmax_at_the_models_end_changes_no_figure():
    logits, other, y = torch.randn(30, 4), torch.randn(30, 4), torch.arange(30) % 4
    task = build_task({"kind": "classification"}, "abcd")
    wanted = evaluate(task, [logits], [y], [other])
    assert evaluate(task, [logits.softmax(1)], [y], [other.softmax(1)]) == pytest.approx(wanted, rel=1e-4)
    torch.testing.assert_close(task.loss(logits.softmax(1), y), task.loss(logits, y))
    answer = class_answer("", {"output": logits.softmax(1)[:1].numpy()}, {"task": {}, "classes": "abcd"})
    assert answer["probability"] == pytest.approx(float(logits[0].softmax(0).max()))


def answers_for(result, sample, capsys):
    """What the run's script says of a sample, and what `paring predict` does."""
    np.save(path := result.folder.parent / "sample.npy", sample.numpy())
    printed = subprocess.check_output([sys.executable, result.folder / "predict.py", path, "--json"])
    capsys.readouterr()
    assert main(["predict", str(result.folder), str(path), "--json"]) == 0
    return json.loads(printed), json.loads(capsys.readouterr().out)


@pytest.mark.long
@pytest.mark.parametrize(
    ("outputs", "end", "task"),
    [(1, nn.Identity(), None), (1, nn.Sigmoid(), "binary"), (3, nn.Sigmoid(), "multilabel"), (3, nn.Softmax(1), None)],
)
def test_a_run_and_its_script_give_the_models_own_probabilities(tmp_path, capsys, outputs, end, task):
    x, model = torch.randn(400, 16), nn.Sequential(picker(outputs), end)
    x[0, :3] = torch.tensor([0.2, -0.3, -0.2])
    y = x[:, :3].argmax(1) if isinstance(end, nn.Softmax) else (x[:, :outputs] > 0).squeeze().long()
    result = paring.compress(model, TensorDataset(x, y), QUICK, task=task, out=tmp_path / "run")
    assert result.summary["dense"]["score"] == 1 and result.summary["exported"]["divergence"] < 0.01
    assert ("ROC AUC" in repr(result)) == (outputs == 1)
    wanted = (model(x[0:1]).sigmoid() if isinstance(end, nn.Identity) else model(x[0:1]))[0, 0].item()
    for answer in answers_for(result, x[0], capsys):
        assert (answer["labels"]["0"] if task == "multilabel" else answer["probability"]) == pytest.approx(
            wanted, abs=0.03
        )


@pytest.mark.long
def test_a_segmenter_with_one_output_trains_and_gives_masks(tmp_path, capsys):
    x, model = torch.randn(80, 3, 8, 8), nn.Conv2d(3, 1, 1, bias=False)
    model.weight.data = torch.tensor([8.0, 0, 0]).reshape(1, 3, 1, 1)
    recipe = f"{QUICK} quant=qat distill=kd trainer.max_epochs=1"
    result = paring.compress(nn.Sequential(model), TensorDataset(x, (x[:, 0] > 0).long()), recipe, out=tmp_path / "run")
    assert result.summary["dense"]["iou"] == 1 and result.summary["exported"]["iou"] > 0.95
    script, command = answers_for(result, x[0], capsys)
    assert (torch.tensor(script["mask"]) == (x[0, 0] > 0)).float().mean() > 0.9 and command["shape"] == [8, 8]


@pytest.mark.parametrize("form", [lambda loader: loader, list, iter])
def test_calibration_and_scans_draw_from_all_over_data_that_is_sorted_by_class(form):
    y = torch.arange(2000) // 200
    loader = DataLoader(TensorDataset(y[:, None] + torch.rand(2000, 16), y), 25)
    data = given(picker(10), form(loader), val=form(loader), test=TensorDataset(torch.randn(10, 16), y[::200]))
    for draw in (lambda: data.calibration(0, 100), lambda: data.validation_sample(100)):
        inputs, labels = map(torch.cat, zip(*(batches := list(draw())), strict=True))
        assert len(labels.unique()) == 10 and len(inputs.unique(dim=0)) == 100 and len(batches) <= 5
        assert inputs[:, 0].long().equal(labels) and next(draw())[0].equal(batches[0][0])


def test_samples_that_are_augmented_without_a_seed_are_drawn_once():
    class Noisy(Dataset):
        random = np.random.default_rng(0)

        def __len__(self):
            return 200

        def __getitem__(self, index):
            return torch.tensor(self.random.normal(size=16)).float(), index % 4

    data = given(picker(4), Noisy())
    for split in ("val", "test"):
        torch.testing.assert_close(list(data.evaluation(split)), list(data.evaluation(split)))


def test_a_test_loader_that_drops_its_last_batch_is_scored_whole():
    samples = TensorDataset(torch.randn(100, 16), torch.arange(100) % 4)
    assert given(picker(4), samples, test=DataLoader(samples, 32, drop_last=True)).size("test") == 100


SIGN = 1.0


def test_a_model_and_its_loss_are_known_by_what_they_compute():
    global SIGN

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.mean, self.settings = picker(4), torch.zeros(16), {"gain": 1.0}

        def forward(self, x):
            return self.body((x - self.mean) * self.settings["gain"] * SIGN)

    samples, config = TensorDataset(torch.randn(64, 16), torch.arange(64) % 4), config_of("model=given", "data=given")

    def digest(smoothing=0.0, **changes):
        vars(model := Net()).update(changes)
        task = paring.CustomTask(lambda output, target: F.cross_entropy(output, target, label_smoothing=smoothing))
        return repr(GivenSource(Objects(model, samples, scorer=task)).results(config))

    digests = [digest(), digest(mean=torch.ones(16)), digest(settings={"gain": 2.0}), digest(smoothing=0.1)]
    assert digests[0] == digest()
    SIGN = -SIGN
    assert len({*digests, digest()}) == 5


@pytest.mark.long
def test_the_script_takes_a_sample_with_or_without_its_batch_axis_and_names_what_else_is_wrong(tmp_path):
    x = torch.randn(200, 16)
    result = paring.compress(picker(3), TensorDataset(x, x[:, :3].argmax(1)), QUICK, out=tmp_path / "run")

    def said(name, sample):
        with (tmp_path / name).open("wb") as stream:
            np.save(stream, sample.numpy())
        done = subprocess.run([sys.executable, result.folder / "predict.py", tmp_path / name], capture_output=True)
        return (done.stdout + done.stderr).decode()

    assert said("x.npy", x[0]) == said("x.npy", x[:1]) and "%" in said("x.npy", x[0])
    assert "one sample has the shape [1, 16], and this array has [2, 16]" in said("x.npy", x[:2])
    assert "save each sample with NumPy" in said("rose.jpg", x[0])
