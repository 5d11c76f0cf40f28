"""Any way of calling a model, from calibration to the exported file."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

import paring
from paring.graph.calls import call
from paring.graph.trees import tensors_in
from paring.targets.onnx.runtime import Session

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)

    def both(self, x):
        return self.last(self.first(x).relu())


class Keywords(Base):
    def forward(self, x, **options):
        return self.both(x * options.get("gain", 1))


class KeywordOnly(Base):
    def forward(self, x, *, gain):
        return {"logits": self.both(x * gain), "extra": {"mean": x.mean(1)}}


class Pair(NamedTuple):
    logits: torch.Tensor
    total: torch.Tensor


class Batched(Base):
    def forward(self, batch):
        return Pair(self.both(batch["image"] + batch["shift"]), batch["image"].sum(1))


@dataclass
class Result:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Gaps(Base):
    def forward(self, x, context=None, mask=None, table=None):
        return Result(self.both(x * mask @ table))


class Recurrent(Base):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 16, 2, batch_first=True)

    def forward(self, x, state):
        y, state = self.gru(self.first(x), state)
        return self.last(y[:, -1]), state


WAYS = {
    Keywords: (lambda n: paring.Call(torch.randn(n, 8), gain=torch.full((n, 1), 9.0)), "x gain", "output"),
    KeywordOnly: (lambda n: {"x": torch.randn(n, 8), "gain": torch.rand(n, 1)}, "x gain", "logits extra.mean"),
    Batched: (lambda n: {"image": torch.randn(n, 8), "shift": torch.rand(n, 8)}, "image shift", "logits total"),
    Gaps: (lambda n: (torch.randn(n, 8), None, torch.rand(n, 8) > 0.3, torch.eye(8)), "x mask table", "logits"),
    Recurrent: (lambda n: (torch.randn(n, 5, 8), torch.randn(2, n, 16)), "x state", "output output1"),
}


@pytest.mark.parametrize("make", WAYS)
@pytest.mark.long
def test_every_function_takes_the_input_and_the_file_keeps_its_names(tmp_path, make):
    (inputs, names, outputs), model = WAYS[make], make().eval()
    batches, unseen = [inputs(64) for _ in range(3)], inputs(7)
    assert paring.Scanner(model, [(batches[0], torch.zeros(64).long())]).baseline["loss"] > 0
    if make is not Recurrent:
        paring.prune_channels(model, batches[0], sparsity=0.25, round_to=4, refit_on=batches)
    paring.prune_obs(model, batches, iterations=3)
    paring.reestimate_bn(model, batches)
    expected = list(tensors_in(call(model, unseen)).values())
    paring.quantize(model, example_input=batches[0], weight_quantize_type="fixed", activation_quantize_type="fixed")
    paring.calibrate(model, batches)
    paring.round_weights(model, batches)
    paring.export_onnx(model, inputs(2), tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [" ".join(value.name for value in side) for side in (graph.input, graph.output)] == [names, outputs]
    for ours, theirs in zip(
        Session(tmp_path / "model.onnx").outputs(*tensors_in(unseen).values()), expected, strict=True
    ):
        assert ours.shape == theirs.shape and (ours - theirs).norm() < 0.05 * theirs.norm()


def test_calibration_sees_the_keywords_that_the_step_gives():
    class Module(LightningModule):
        def training_step(self, batch):
            return self.net(batch, gain=100).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    module, rows = Module(), torch.randn(32, 8)
    module.net = Keywords()
    trainer = Trainer(max_epochs=0, callbacks=[paring.QAT()], logger=False, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(rows, 32))
    assert 127 * float(module.net.first.input_quantizer.scale()) == pytest.approx(100 * float(rows.abs().max()))


def test_any_axis_can_be_dynamic(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 2, 3, 2)).eval(), torch.randn(4, 4, 12)
    paring.quantize(model)
    paring.calibrate(model, [x])
    paring.export_onnx(model, x, tmp_path / "model.onnx", dynamic_axes={"input": {2: "length"}})
    longer = torch.randn(3, 4, 20)
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(longer), model(longer), rtol=0, atol=0.02)
    dimensions = onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [d.dim_param or d.dim_value for d in dimensions] == ["batch", 4, "length"]


@pytest.mark.parametrize(
    ("axes", "message"),
    [({"y": [1]}, "no input 'y'"), ({"input": [2]}, "no axis 2"), ({"input": [1]}, "cannot be made")],
)
def test_an_axis_that_cannot_be_dynamic_is_refused(tmp_path, axes, message):
    with pytest.raises(paring.ParingError, match=message):
        paring.export_onnx(nn.Sequential(nn.Linear(8, 2)), torch.ones(2, 8), tmp_path / "model.onnx", dynamic_axes=axes)
    assert not list(tmp_path.iterdir())


class OneByOne(Base):
    """As torchvision's detectors, it loops over the samples."""

    def forward(self, x):
        return torch.stack([self.both(row) for row in x])


def test_a_file_that_works_at_one_batch_size_declares_the_examples_and_says_so(tmp_path):
    model, x = OneByOne().eval(), torch.randn(5, 8)
    with pytest.warns(paring.ParingWarning, match="only the example's batch size"):
        paring.export_onnx(model, x, tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x), model(x))
    assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 5


class Squeezing(Base):
    def forward(self, x):
        return self.both(x.mean(-1, keepdim=True).squeeze())


class TimeFirst(Base):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8)

    def forward(self, x):
        return self.both(self.gru(x)[0].mean(0))


@pytest.mark.parametrize(
    ("make", "shape", "other"), [(Squeezing, (1, 8, 3), (5, 8, 3)), (TimeFirst, (10, 4, 8), (7, 5, 8))]
)
def test_the_batch_is_found_and_left_free(tmp_path, make, shape, other):
    model, x = make().eval(), torch.randn(other)
    paring.export_onnx(model, torch.randn(shape), tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x), model(x))
