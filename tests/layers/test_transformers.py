"""What quantizing a transformer needs: Conv1D, integer attention, and smoothing."""

from collections import deque
from copy import deepcopy

import pytest
import torch
from language import text_model
from running import nonzeros_of
from torch import nn

import paring
from paring.calibration.smoothing import best_factors
from paring.graph.calls import probe
from paring.graph.walker import Walker
from paring.layers.adoption import make_compressible
from paring.layers.compressed import CompressedLinear
from paring.layers.plain import plain_state
from paring.targets.agreement import export_error
from paring.targets.onnx.runtime import Session
from paring.targets.patterns import broken_patterns


class Attending(nn.Module):
    def __init__(self, cross):
        super().__init__()
        self.attention, self.cross = nn.MultiheadAttention(32, 4, batch_first=True), cross
        nn.init.normal_(self.attention.in_proj_bias)

    def forward(self, x):
        other = x.flip(1)[:, :3] if self.cross else x
        return self.attention(x, other, other, need_weights=False)[0]


@pytest.mark.parametrize(("cross", "kernels"), [(False, 2), (True, 4)])
def test_attentions_projections_run_on_integers(tmp_path, cross, kernels):
    model, x = Attending(cross).eval(), torch.randn(8, 5, 32)
    paring.prune_nm(model, example_input=x)
    expected = probe(model, x)
    paring.quantize(model, weight_bits=7, example_input=x, smoothing=True)
    paring.calibrate(model, [x])
    paring.export_onnx(model, x, path := tmp_path / "model.onnx")
    error, explained = export_error(model, file := Session(path), [x])
    assert (
        file.count_layers()["integer_layers"] == kernels
        and error <= explained
        and not broken_patterns(model, nonzeros_of(path))
    )
    assert 0 < (probe(model, x) - expected).norm() < 0.05 * expected.norm()


def test_smoothing_saves_the_channels_beside_an_outlier_and_leaves_plain_weights(tmp_path):
    x, errors = torch.randn(16, 9, 32) * torch.tensor([200.0] + [1] * 31), {}
    for smoothing in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32)).eval()
        model[0].weight.data[:, 0] /= 200
        expected, grids = probe(model, x), {"weight_quantize_type": "fixed", "activation_quantize_type": "fixed"}
        paring.quantize(model, weight_bits=7, example_input=x, smoothing=smoothing, **grids)
        paring.calibrate(model, iter([x]))
        paring.round_in_turn(model, [x])
        paring.export_onnx(model, x, tmp_path / "model.onnx")
        errors[smoothing] = (Session(tmp_path / "model.onnx")(x).flatten() - expected).norm() / expected.norm()
    assert errors[True] < 0.03 and errors[False] > 0.3
    (plain := nn.Sequential(nn.Linear(32, 32))).load_state_dict(plain_state(model))
    assert (probe(plain, x) - expected).norm() < 0.03 * expected.norm()


def test_smoothing_spares_channels_whose_rare_peaks_it_has_not_seen(monkeypatch):
    """After a GELU most channels are near zero, and fire now and then. One of them is huge, for a few tokens."""
    x, errors = nn.functional.gelu(torch.randn(96, 16, 512) * 1.5 - 4.5) + 0.01, []
    x[:, 0, 0] = 100
    dense, known, new = nn.Sequential(nn.Linear(512, 64)).eval(), deque(x[:32].split(8)), x[32:]
    dense[0].weight.data[:, 0] /= 100
    for choose in (best_factors, lambda *args: best_factors(*args[:5])):  # the second assumes uniform noise
        monkeypatch.setattr("paring.calibration.smoothing.best_factors", choose)
        grids = {"weight_quantize_type": "fixed", "activation_quantize_type": "fixed", "activation_grid": "auto"}
        paring.quantize(model := deepcopy(dense), weight_bits=7, example_input=new, smoothing=True, **grids)
        paring.calibrate(model, known)
        errors.append((probe(model, new) - probe(dense, new)).square().mean())
    assert errors[0] < 0.2 * errors[1]


def test_a_patch_embeddings_output_is_not_rounded():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix = nn.Conv2d(3, 32, 4, 4), nn.Linear(32, 32)

        def forward(self, x):
            return self.mix(self.embed(x).flatten(2).transpose(1, 2))

    model, x = Patches().eval(), torch.randn(16, 3, 16, 16)
    model.embed.bias.data[0], model.mix.weight.data[:, 0] = 200, 0
    expected = probe(model, x)
    paring.quantize(model, example_input=x, placement="auto", smoothing=True)
    paring.calibrate(model, [x])
    assert (probe(model, x) - expected).norm() < 0.05 * expected.norm()


def test_conv1d_is_cut_pruned_and_quantized_along_its_inputs_and_keeps_its_layout(tmp_path):
    model, x = text_model("gpt2"), {"input_ids": torch.randint(5, 17, (16, 9))}
    model.config.use_cache = False
    paring.prune_channels(model, x, sparsity=0.5, score="obs", refit_on=[x])
    paring.prune_obs(model, [x], None)
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x])
    weight = plain_state(model)["transformer.h.0.mlp.c_fc.weight"]
    assert weight.shape == (32, 64) and paring.check_sparsity(weight.T, 2, 4)
    assert paring.compressed_share(model)["quantized"] == 1 and model.transformer.h[0].attn.c_attn.out_features == 48
    paring.save(model, tmp_path / "model.pt")
    (again := text_model("gpt2")).config.use_cache = False
    assert probe(paring.load(tmp_path / "model.pt", again), x).equal(probe(model, x))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_the_walk_through_a_model_that_looks_at_its_mask_costs_about_one_pass(family, monkeypatch):
    model, products = text_model(family), []
    model.config.use_cache = False
    batches = [{"input_ids": torch.randint(5, 17, (4, n)), "attention_mask": torch.ones(4, n).long()} for n in (5, 7)]
    layers = [layer for layer in make_compressible(model, batches[0]).values() if isinstance(layer, nn.Linear)]
    with torch.no_grad():
        walker, operate = Walker(model, batches, layers), CompressedLinear.operate
        monkeypatch.setattr(CompressedLinear, "operate", lambda *args: products.append(1) or operate(*args))
        assert all(len(list(walker.calls(layer))) == 2 for layer in layers)
    assert len(products) <= 2 * len(layers)
