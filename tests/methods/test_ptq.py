"""`quant=ptq`."""

from copy import deepcopy

import pytest
import torch
from effects import CONV
from fitting import LOADER, fit
from torch import nn

import paring
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_its_grid(run):
    levels = run.final(f"{CONV}.weight").flatten(1) / run.final(f"{CONV}.weight_quantizer.log_step").exp()[:, None]
    return (levels - levels.round()).abs().max() < 1e-3 and levels.abs().max() > 30


EFFECTS = {"quant=ptq": on_its_grid}


def test_post_training_quantization_trains_in_float():
    floating, *_ = fit(paring.ASP(), max_epochs=1)
    quantized, *_ = fit(paring.ASP(), paring.PTQ(rounding="nearest"), max_epochs=1)
    torch.testing.assert_close(quantized.net.fc.weight, floating.net.fc.weight)
    assert {row["weight_bits"] for row in paring.describe_layers(quantized.net)} == {8}


def test_a_checkpoint_from_before_ptq_is_not_passed_off_as_quantized(tmp_path):
    module, trainer, _ = fit(paring.PTQ(), paring.CompressedCheckpoint(tmp_path, "a"), max_epochs=1)
    with pytest.raises(paring.ParingError, match="float"):
        trainer.validate(module, LOADER, tmp_path / "a.ckpt")


def calibrated(bits):
    torch.manual_seed(0)
    convs = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=2), nn.ReLU()]
    dense, batches = nn.Sequential(*convs, nn.Flatten(), nn.Linear(128, 6)).eval(), list(torch.rand(8, 32, 3, 6, 6) + 1)
    model = deepcopy(dense)
    paring.fold_bn(model, example_input=batches[0])
    paring.quantize(
        model, weight_bits=bits, activation_bits=None, weight_quantize_type="fixed", example_input=batches[0]
    )
    paring.calibrate(model, batches)
    return dense, model.eval(), batches


@pytest.mark.parametrize("how", ["nearest", "gptq", "sequential"])
@torch.no_grad()
def test_bias_correction_leaves_no_channel_a_mean_error(how):
    def mean_errors(correct):
        dense, model, batches = calibrated(3)
        x, errors = torch.cat(batches), []
        if how == "gptq":
            paring.round_weights(model, batches, bias_correction=correct)
        else:
            paring.round_in_turn(model, batches, rounding=how == "sequential", bias_correction=correct)
        for start, stop in [(0, 2), (3, 4), (6, 7)][: 1 if how == "gptq" else 3]:
            given = model[:start](x)
            errors.append((model[start:stop](given) - dense[start:stop](given)).transpose(0, 1).flatten(1).mean(1))
        return torch.cat(errors).abs().max()

    assert mean_errors(True) < 1e-5 < 1e-3 < mean_errors(False)


@torch.no_grad()
def test_rounding_in_turn_loses_less_than_rounding_to_nearest():
    dense, model, batches = calibrated(3)
    x = torch.rand(64, 3, 6, 6) + 1
    nearest = (model(x) - dense(x)).norm()
    paring.round_in_turn(model, batches, bias_correction=False)
    assert (model(x) - dense(x)).norm() < 0.7 * nearest


@pytest.mark.parametrize("grid", ["symmetric", "asymmetric"])
@pytest.mark.parametrize(
    ("rare", "method", "survives"), [(300, "mse", False), (300, "relative", True), (1e-6, "relative", True)]
)
@torch.no_grad()
def test_rare_samples_of_another_scale_do_not_cost_the_ordinary_ones_their_levels(grid, rare, method, survives):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 8)), torch.randn(1024, 256) + 1
    x[::500] *= rare
    paring.quantize(model, activation_grid=grid, activation_quantize_type="fixed", example_input=x)
    paring.calibrate(model, x.split(512), method=method)
    ordinary = x[1:500]
    assert ((model[0].input_quantizer(ordinary) - ordinary).norm() < 0.2 * ordinary.norm()) == survives


@pytest.mark.parametrize(("samples", "rank", "most"), [(16, 0, 1.01), (256, 0, 1.01), (16, 8, 0.7)])
def test_fitted_rounding_follows_real_correlations_and_not_those_of_chance(samples, rank, most):
    x = 0.3 * torch.randn(4000, 64) + torch.randn(4000, rank) @ torch.randn(rank, 64) / 3
    dense = nn.Sequential(nn.Linear(64, 64))
    nearest = deepcopy(dense)
    paring.quantize(nearest, weight_bits=4, activation_bits=None, weight_quantize_type="fixed")
    paring.calibrate(nearest, [x[:samples]])
    paring.round_weights(fitted := deepcopy(nearest), [x[:samples]], bias_correction=True)
    errors = [(model.eval()(x) - dense(x))[samples:].norm() for model in (fitted, nearest)]
    assert errors[0] < most * errors[1]


@pytest.mark.parametrize(("bits", "held", "once"), [(7, 1 << 26, True), (6, 1 << 26, False), (7, 1000, False)])
@torch.no_grad()
def test_auto_rounds_while_it_calibrates_where_grids_are_fine_and_matrices_small(bits, held, once, monkeypatch):
    monkeypatch.setattr("paring.calibration.rounding._MOST_HESSIAN_VALUES", held)
    dense, _, batches = calibrated(bits)
    x, errors, samples = torch.rand(64, 3, 6, 6) + 1, {}, []
    for rounding in ("nearest", "sequential", "auto"):
        model, method = deepcopy(dense), paring.PTQ(rounding=rounding, weight_bits=bits, activation_bits=None)
        samples.clear()
        model[2].register_forward_hook(lambda _, __, y: samples.append(len(y)))
        begin([method], model, Context(lambda: batches, lambda _: [], trains=False))
        finish([method])
        seen, errors[rounding] = sum(samples), (model(x) - dense(x)).norm()
    assert (seen // 256 == 1) == once
    assert errors["auto"] < 1.1 * errors["sequential"] and errors["auto"] < 0.8 * errors["nearest"]
