"""Layers that hold much of a model's weights in forms other than torch's plainest."""

import copy

import onnx
import pytest
import timm.layers
import torch
import torch.nn.functional as F
from torch import nn

import paring
from paring.layers.compressed import compressed_layers
from paring.targets.onnx.runtime import Session


class Casting(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Doubling(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias)


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x) if self.training else x)


class Flattening(nn.Linear):
    def forward(self, x):
        return super().forward(x.mean(1) if x.dim() == 3 else x)


class WithoutBias(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight)


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
@pytest.mark.parametrize("kind", [timm.layers.Linear, Casting, Doubling, Dropping, Flattening, WithoutBias])
def test_a_subclass_is_compressed_only_if_its_forward_is_the_plain_one(kind):
    model = nn.Sequential(nn.Linear(8, 8), kind(8, 4)).eval()
    paring.quantize(model, example_input=torch.randn(2, 8))
    assert ("1" in compressed_layers(model)) == (kind in (timm.layers.Linear, Casting))


class Recommender(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bag, self.fc = nn.EmbeddingBag(500, 16, **options), nn.Linear(16, 2)

    def forward(self, ids, offsets=None, weights=None):
        return self.fc(self.bag(ids, offsets, weights))


IDS = torch.randint(500, (6, 5), generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor([2]), 7)
FLAT, OFFSETS = IDS.flatten(), torch.tensor([0, 4, 4, 10, 15, 30])
BAGS = [
    ({"mode": "mean"}, (IDS,)),
    ({"mode": "max", "padding_idx": 7}, (IDS,)),
    ({"mode": "mean", "padding_idx": 7, "sparse": True}, (FLAT, OFFSETS)),
    ({"mode": "max", "padding_idx": 7}, (FLAT, OFFSETS)),
    ({"mode": "sum", "include_last_offset": True}, (FLAT, OFFSETS, torch.linspace(0, 1, 30))),
]


@pytest.mark.parametrize(("options", "inputs"), BAGS)
def test_a_bag_pools_its_rounded_rows_as_torchs_own_does(options, inputs):
    plain = Recommender(**options).eval()
    paring.quantize(model := copy.deepcopy(plain), example_input=inputs, activation_bits=None, exclude=["fc"])
    paring.calibrate(model, [paring.Call(*inputs)])
    plain.bag.weight.data = model.bag.deployed().weight.detach()
    torch.testing.assert_close(model(*inputs), plain(*inputs))
    for network in (model, plain):
        network(*inputs).sum().backward()
    torch.testing.assert_close(model.bag.weight.grad.to_dense(), plain.bag.weight.grad.to_dense())


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
@pytest.mark.parametrize(("options", "inputs"), BAGS[::2])
def test_a_bags_table_ships_as_integers(tmp_path, options, inputs):
    paring.quantize(model := Recommender(**options).eval(), example_input=inputs)
    paring.calibrate(model, [paring.Call(*inputs)])
    paring.export_onnx(model, inputs, file := tmp_path / "model.onnx")
    (table,) = (tensor for tensor in onnx.load(file).graph.initializer if tensor.dims == [500, 16])
    assert table.data_type == onnx.TensorProto.INT8
    torch.testing.assert_close(Session(file)(*inputs), model(*inputs), rtol=0, atol=0.02)
