import copy
import json
import random
import signal

import onnxruntime
import pytest
import torch
import torchmetrics
from running import assert_same_run, checkpoint_of, job_of, read_json, signal_at, train, wandb_runs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paring
from paring.errors import ParingError
from paring.run.baseline import dense_baseline
from paring.sources.digests import results_digest

QUICK = "export.latency_seconds=0 logger=none calibration.samples=64"


def signs(count=200):
    """Points whose class is the largest of their first three values, and a network that knows it."""

    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3))

        def forward(self, points):
            return self.body(points)

    x, model = torch.randn(count, 16), Local()
    y, optimizer = x[:, :3].argmax(1), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval(), x, y


def session_of(result):
    return onnxruntime.InferenceSession(result.path)


def test_one_call_ships_a_local_class_and_leaves_the_caller_alone(tmp_path):
    model, x, y = signs()
    before, loader = copy.deepcopy(model), DataLoader(TensorDataset(x, y), 32, shuffle=True)
    states = torch.get_rng_state(), random.getstate(), signal.getsignal(signal.SIGINT), torch.get_num_threads()
    with torch.no_grad():
        result = paring.compress(model, loader, "quant=ptq export.latency_seconds=0 threads=2", out=tmp_path / "a, b")
    assert torch.get_rng_state().equal(states[0])
    assert (random.getstate(), signal.getsignal(signal.SIGINT), torch.get_num_threads()) == states[1:]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not model.training and type(model.body[0]) is nn.Linear
    assert result.folder == tmp_path / "a, b" and result.summary == read_json(result.folder / "summary.json")
    assert result.summary["exported"]["accuracy"] > 0.8 and result.summary["exported"]["integer_layers"] == 2
    (shipped,) = session_of(result).run(None, {"points": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(shipped), result.model(x), rtol=0, atol=0.2)
    assert not result.model(x).equal(model(x)) and not result.model.training
    assert "Test accuracy" in repr(result) and "<td>Test accuracy</td>" in result._repr_html_()
    assert (result.folder / "report.html").exists() and len(wandb_runs(result.folder)) == 1


@pytest.mark.long
def test_the_call_gives_the_command_lines_file_for_the_same_batches(tmp_path, tiny):
    words = [word for word in tiny if not word.startswith("data")]
    words += ["data=custom", "data._target_=test_api.Batches", "quant=ptq"]
    by_command = train(tmp_path / "command", *words)
    data = Batches()
    result = paring.compress(
        dense_baseline(job_of(*words)),
        data.train_dataloader(),
        f"quant=ptq {QUICK}",
        val=data.val_dataloader(),
        test=data.test_dataloader(),
        out=tmp_path / "call",
    )
    assert result.path.read_bytes() == (tmp_path / "command" / by_command["file"]["name"]).read_bytes()
    assert result.summary["exported"]["accuracy"] == by_command["exported"]["accuracy"]


class Batches:
    def __init__(self):
        x = torch.randn(96, 3, 16, 16, generator=torch.Generator().manual_seed(1))
        self.parts = [TensorDataset(part, torch.arange(32) % 3) for part in x.split(32)]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 8)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 8)


@pytest.mark.long
def test_the_same_call_goes_on_exactly_and_another_model_is_refused(tmp_path):
    model, x, y = signs()
    data, recipe = TensorDataset(x, y), f"prune=asp quant=qat trainer.max_epochs=2 {QUICK}"
    whole = paring.compress(model, data, recipe, out=tmp_path / "whole")
    with signal_at(7, number=signal.SIGINT), pytest.raises(KeyboardInterrupt):
        paring.compress(model, data, recipe, out=tmp_path / "parts")
    assert checkpoint_of(tmp_path / "parts")["global_step"] == 7
    parts = paring.compress(model, data, recipe, out=tmp_path / "parts")
    assert_same_run(whole.folder, parts.folder)
    written = parts.path.stat().st_mtime_ns
    again = paring.compress(model, data, recipe, out=tmp_path / "parts")
    assert again.path.stat().st_mtime_ns == written and again.model(x).equal(whole.model(x))
    with pytest.raises(ParingError, match="have changed since"):
        paring.compress(model, TensorDataset(x + 1, y), recipe, out=tmp_path / "parts")
    with torch.no_grad():
        model.body[0].bias += 1
    with pytest.raises(ParingError, match="model: its weights have changed"):
        paring.compress(model, data, recipe, out=tmp_path / "parts")


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(50, 16), nn.Linear(16, 24)

    def forward(self, ids, mask):
        return {"embedding": self.out((self.words(ids) * mask[..., None]).sum(1))}


@pytest.mark.long
def test_inputs_keep_their_names_and_the_axes_that_vary_stay_free(tmp_path):
    batches = [
        {"mask": torch.ones(4, length), "ids": torch.randint(50, (4, length)), "note": ["a"] * 4}
        for length in [3, 5, 8] * 4
    ]
    result = paring.compress(model := Tokens(), iter(batches), f"quant=ptq {QUICK}", out=tmp_path)
    assert result.summary["metric"]["name"] == "cosine" and result.summary["exported"]["cosine"] > 0.99
    given = {"ids": torch.randint(50, (2, 7)), "mask": torch.ones(2, 7)}
    (shipped,) = session_of(result).run(["embedding"], {name: x.numpy() for name, x in given.items()})
    assert torch.cosine_similarity(torch.from_numpy(shipped), model(**given)["embedding"]).min() > 0.99


class Optional(nn.Linear):
    def forward(self, x, shift=None):
        return super().forward(x) + (0 if shift is None else shift[:, None])


def test_a_batch_with_two_readings_names_the_keyword_that_settles_it(tmp_path):
    model, data = Optional(8, 4), (torch.randn(60, 8), torch.arange(60) % 4)
    with pytest.raises(ParingError, match="inputs=lambda batch"):
        paring.compress(model, data, QUICK, out=tmp_path)
    result = paring.compress(
        model, data, f"{QUICK} quant=none", inputs=lambda b: b[0], labels=lambda b: b[1], out=tmp_path
    )
    assert list(result.summary["file"]["inputs"]) == ["input"] and result.summary["metric"]["name"] == "accuracy"


class Unexportable(nn.Linear):
    def forward(self, x):
        return torch.as_tensor(super().forward(x).detach().numpy().cumsum(1)) + 0 * self.bias


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (nn.Linear(9, 3), {}, "does not run on a batch whose tensors are"),
        (nn.Linear(8, 3), {"recipe": "model=resnet20"}, "pass the model as `model`"),
        (nn.Linear(8, 3), {"recipe": "quant=ptx"}, "ptq"),
        (nn.Linear(8, 3), {"recipe": "quant=qat trainer.devices=2"}, "one device"),
        (nn.Linear(8, 3), {"minutes": 3}, "give `max_drop`"),
        (nn.Linear(8, 3), {"val": []}, "`val` is empty"),
        (len, {}, "must be an nn.Module"),
        (Unexportable(8, 3), {"recipe": f"quant=qat {QUICK}"}, "before any long work"),
    ],
)
def test_a_mistake_is_named_before_any_work(tmp_path, model, keywords, message):
    with pytest.raises(ParingError, match=message):
        paring.compress(model, torch.randn(60, 8), out=tmp_path, **keywords)
    assert not (tmp_path / "checkpoints").exists()


def test_a_failing_metric_shows_before_the_training(tmp_path):
    def broken(output):
        raise ValueError("no such box")

    task = paring.CustomTask(nn.functional.mse_loss, torchmetrics.MeanSquaredError(), decode=broken)
    data = torch.randn(60, 8), torch.randn(60, 3)
    with pytest.raises((ParingError, ValueError), match="no such box"):
        paring.compress(nn.Linear(8, 3), data, f"quant=qat {QUICK}", task=task, out=tmp_path)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.long
def test_with_max_drop_it_searches_without_labels(tmp_path):
    model, x, _ = signs(400)
    words = f"search.goal=size search.trials=2 {QUICK}"
    result = paring.compress(model, x, words, max_drop=5, minutes=2, out=tmp_path)
    search = json.loads((tmp_path / "search.json").read_text())
    assert result.folder == tmp_path / "best" and search["met"] and search["test_scorings"] == 1
    assert [trial["status"] for trial in search["trials"]] == ["finished"] * 2
    assert result.summary["metric"]["name"] == "top_class" and result.summary["exported"]["score"] > 0.85
    assert (result.model(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.9


def test_a_language_model_goes_block_by_block(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()
    tokens = torch.randint(64, (20, 16))
    result = paring.compress(
        model, tokens, "quant=ptq quant.weight_bits=4 quant.group_size=16 logger=none", out=tmp_path
    )
    assert result.path == tmp_path / "model" and 0 < result.summary["exported"]["divergence"] < 0.01
    weight = result.model.model.layers[0].mlp.up_proj.weight
    assert len(weight[0, :16].unique()) <= 16 and not weight.equal(model.model.layers[0].mlp.up_proj.weight)


def test_a_second_call_is_refused_after_any_change_that_would_give_another_result(tmp_path):
    class Gated(nn.Sequential):
        def forward(self, x):
            return self.act(super().forward(x))

    model, x = Gated(nn.Linear(16, 3)), torch.randn(200, 16, dtype=torch.float64)
    model.act = torch.relu
    assert paring.compress(model, x, QUICK, out=tmp_path).summary["config"]["quant"]["kind"] == "ptq"
    assert paring.compress(copy.deepcopy(model), x, QUICK, out=tmp_path).path.exists()
    with pytest.raises(ParingError, match=r"another export\.weight_storage"):
        paring.compress(model, x, f"{QUICK} export.weight_storage=int8", out=tmp_path)
    model[0].register_forward_hook(lambda _, __, y: -y)
    with pytest.raises(ParingError, match="what it or its task computes"):
        paring.compress(model, x, QUICK, out=tmp_path)
    with torch.no_grad():
        model[0].bias[0] += 1
    with pytest.raises(ParingError, match="its weights have changed"):
        paring.compress(model, x, QUICK, out=tmp_path)


def test_a_models_digest_covers_its_settings_and_its_task():
    conv, batch = nn.Conv2d(1, 1, 1), (torch.randn(2, 1, 1, 4), torch.randn(2, 1, 1, 4))
    tasks = [None, *(paring.CustomTask(loss) for loss in (nn.functional.mse_loss, nn.functional.l1_loss))]
    digests = [results_digest(conv, task, batch) for task in tasks]
    assert digests[0] == results_digest(copy.deepcopy(conv), None, batch)
    conv.stride = 2, 2
    assert len({*digests, results_digest(conv, None, batch)}) == 4
