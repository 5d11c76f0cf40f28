"""Each layer's precision follows its measured damage and time."""

import numpy as np
import onnx
import pytest
import torch
from networks import Mixed, head
from running import checkpoint_of, config_of, train
from torch import nn

import paring
from paring.algorithms.widening import Network, fastest_within
from paring.calibration.damage import ClassDivergence, Divergence, HeldOut, set_aside
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish
from paring.layers.grids import in_float, quantizers_of
from paring.layers.placement import placement_of
from paring.layers.recipe import recipe_of
from paring.run.shipping.objections import reasons_not_to_ship
from paring.targets.clock import Clock, LayerTimes
from paring.targets.onnx.kernel_times import OnnxClock
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.runtime import Session, runtime_operators

USUAL = {"weight_bits": 7, "placement": "auto", "activation_grid": "auto", "rounding": "auto", "mixed": True}


class Offset(nn.Module):
    """Passes a tensor on, with a huge value in its first position. No factor for a channel can mend its range."""

    def forward(self, x):
        return torch.cat([x[..., :1] * 0 + 3000, x[..., 1:]], -1)


class Trim(nn.Module):
    def forward(self, x):
        return x[..., 1:]


def fragile(num_classes=3):
    """Five layers, of which the third cannot have its input and output rounded."""
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU())
    model = nn.Sequential(
        first, Offset(), nn.Conv2d(8, 8, 1), Trim(), nn.Tanh(), nn.Conv2d(8, 8, 1), head(8, num_classes)
    )
    model[6][2].weight.data *= 300
    model[6][2].bias.data -= model(samples()).mean(0).detach()
    return model.eval()


def samples(side=8, seed=0):
    return torch.randn(128, 3, side, side, generator=torch.Generator().manual_seed(seed))


def quantized(model, cache, x=None, method=paring.PTQ, **options):
    x = samples() if x is None else x
    methods = [method(**USUAL | options)]
    begin(methods, model, Context(lambda: x.split(32), lambda _: [], trains=False, scratch=cache))
    finish(methods)
    return model


def widened(model):
    return recipe_of(model)["quant"].get("widened", [])


def test_the_layer_that_does_the_harm_is_left_in_float_and_named(tmp_path):
    model, new = quantized(fragile(), tmp_path, max_divergence=0.02), samples(seed=1)
    assert widened(model) == ["2"] and [note["name"] for note in paring.skipped_layers(model)] == ["2"]
    assert recipe_of(model)["quant"]["weights"] == {"0.0": 7, "0.2": 8, "2": 8, "5": 7, "6.2": 7}
    paring.export_onnx(model, new, file := tmp_path / "model.onnx")
    assert ClassDivergence().between(Session(file)(new), fragile()(new).detach()) < 0.02
    assert Session(file).count_layers() == {"integer_layers": 4, "float_layers": 1}
    weights = [tensor for tensor in onnx.load(file).graph.initializer if tensor.name.endswith(".weight")]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.INT8] * 5
    assert "masks" not in recipe_of(model)  # the zeros of the first rounding are not taken for pruning
    paring.save(model, tmp_path / "saved.ckpt")
    assert paring.load(tmp_path / "saved.ckpt", fragile())(new).equal(model(new))
    (again := paring.PTQ(**USUAL)).attach(model, Context(lambda: [new], lambda _: []))
    assert again.explains_model()


def test_a_target_that_is_not_timed_leaves_that_layer_out(tmp_path):
    model = quantized(fragile(), tmp_path, max_divergence=0.02, runtime="tensorrt")
    assert "2" in widened(model) and "2" not in recipe_of(model)["quant"]["weights"]


@pytest.mark.parametrize("fixed", [{"mixed": False}, {"float_layers": 0}, {"overrides": {"2": {"activation_bits": 8}}}])
def test_widths_that_the_user_fixes_stay_and_draw_a_warning(tmp_path, fixed):
    with pytest.warns(paring.ParingWarning, match="above quant.max_divergence=0.02"):
        model = quantized(fragile(), tmp_path, max_divergence=0.02, **fixed)
    assert model[2].input_quantizer.bits == 8 and model[2].weight_quantizer.bits == 7


def test_typing_a_width_fixes_it():
    assert config_of("quant=ptq")["quant"]["mixed"] and config_of("quant=qat", "quant.float_layers=0")["quant"]["mixed"]
    for key in ("weight_bits=7", "activation_bits=8"):
        assert not config_of("quant=ptq", f"quant.{key}")["quant"]["mixed"]


@pytest.mark.parametrize("divergence", [ClassDivergence(), Divergence()])
def test_each_tensors_estimated_damage_is_what_it_does_alone(divergence):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval(), torch.randn(2048, 16)
    paring.quantize(
        model, weight_bits=16, activation_bits=5, weight_quantize_type="fixed", activation_quantize_type="fixed"
    )
    held_out = HeldOut(model, [x], divergence)
    paring.calibrate(model, [x])
    damage = held_out.damage()
    for quantizer in map(model.get_submodule, placement_of(model)["quantizers"]):
        with in_float(nn.ModuleList(q for q in quantizers_of(model) if q is not quantizer)):
            assert damage[quantizer] == pytest.approx(held_out.distance(), rel=0.2)


@pytest.mark.parametrize(("sizes", "kept"), [([64] * 16, 960), ([16] * 8, 96), ([128], 96), ([8, 8], 8)])
def test_held_out_samples_are_not_calibrated_on(sizes, kept):
    first, second = (torch.cat(list(part)) for part in set_aside(torch.arange(sum(sizes)).split(sizes)))
    assert first.tolist() == list(range(kept)) and second.tolist() == list(range(kept, sum(sizes)))


@pytest.mark.parametrize(
    ("most", "in_float", "factors"),
    [(100, [1, 0, 0], False), (12, [1, 0, 0], True), (3, [1, 0, 1], True), (-1, [1, 1, 1], None)],
)
def test_the_cheapest_cure_comes_first(most, in_float, factors):
    """The first layer is faster in float. The second's factors cost 0.1, its float 5, and the third's float 1."""
    own, nothing = np.eye(3, dtype=bool), np.zeros(3)
    times = np.array([2.0, 1, 1]), np.array([1.0, 6, 2])
    network = Network(
        own, own, own[1:2], *times, nothing, np.array([0.1]), np.array([1.0, 2, 9]), np.array([5.0]), nothing
    )
    best = fastest_within(network, network.choice(np.zeros(3, bool), np.zeros(1, bool)), most)
    assert best.in_float.tolist() == list(map(bool, in_float)) and factors in (None, best.with_factors[0])


def mobile():
    torch.manual_seed(0)
    convs = nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, 2, 1, groups=32)
    layers = [layer for conv in (*convs, nn.Conv2d(32, 16, 1)) for layer in (conv, nn.ReLU())]
    return nn.Sequential(*layers, head(16, 3)).eval()


@pytest.mark.parametrize("method", [paring.PTQ, paring.QAT])
@pytest.mark.parametrize(
    ("on_integers", "files", "count"),
    [
        ([0.5] * 5, None, 0),
        ([2, 2, 0.5, 0.5, 0.5], [4, 5], 2),
        ([2, 2, 0.5, 0.5, 0.5], [6, 5], 5),
        ([1.01, 0.9, 0.9, 0.9, 0.9], [4.6, 5], 0),
    ],
)
def test_layers_that_integers_slow_are_left_in_float(tmp_path, monkeypatch, method, on_integers, files, count):
    """Each layer takes 1 ms in float. `files` has the times of the whole file and of the float one."""
    monkeypatch.setattr(
        Clock,
        "layers",
        lambda _, names, gates: LayerTimes(dict(zip(names, on_integers, strict=True)), dict.fromkeys(names, 1)),
    )
    monkeypatch.setattr(Clock, "files", lambda *_: files)
    monkeypatch.delitem(USUAL, "rounding")
    model = quantized(mobile(), tmp_path, samples(32), method)
    assert widened(model) == list(recipe_of(model)["layers"])[:count]


def test_a_tiny_network_is_not_timed_and_a_larger_ones_times_are_kept(tmp_path):
    quantized(mobile(), tmp_path)
    assert not list(tmp_path.glob("timings-*"))
    first = widened(quantized(mobile(), tmp_path, samples(32)))
    (path,) = tmp_path.glob("timings-*.json")
    kept = path.read_text()
    assert widened(quantized(mobile(), tmp_path, samples(32))) == first and path.read_text() == kept


def test_a_timing_that_fails_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(Clock, "layers", lambda _, names, gates: LayerTimes(*[dict.fromkeys(names, 1)] * 2))
    monkeypatch.setattr(OnnxClock, "file_of", lambda *_: 1 / 0)
    with pytest.warns(paring.ParingWarning, match="timing it failed: division by zero. Set quant.float_layers"):
        assert not widened(quantized(mobile(), tmp_path, samples(32)))


def test_a_quantized_model_keeps_its_count_of_float_layers_unless_another_is_asked_for(tmp_path):
    model = quantized(mobile(), tmp_path, float_layers=2)
    for count in (None, 2, 0, 3):
        (method := paring.PTQ(**USUAL, float_layers=count)).attach(model, Context(lambda: [samples()], lambda _: []))
        assert method.explains_model() == (count in (None, 2))


@pytest.mark.long
@pytest.mark.parametrize("count", [0, 2])
def test_the_file_that_is_timed_runs_the_kernels_of_the_one_that_ships(tmp_path, count):
    import timm

    x = samples(32)[:2]
    paring.fold_bn(model := timm.create_model("test_efficientnet").eval())
    quantized(model, tmp_path, x, float_layers=count)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    timed, shipped = map(runtime_operators, (file_to_time(model, x, "cpu"), tmp_path / "model.onnx"))
    assert timed["QLinearConv"] > 10 and not shipped["Max"] and not timed["ReduceMean"]
    assert set((timed - shipped) + (shipped - timed)) <= {"Flatten", "Reshape", "Squeeze"}


@pytest.mark.long
@pytest.mark.parametrize("activation_bits", [8, 12])
def test_a_file_can_be_timed_where_the_quicker_exporter_fails(activation_bits):
    model, x = Mixed().eval(), torch.randn(4, 3, 8, 8)
    paring.quantize(model, activation_bits=activation_bits, example_input=x)
    paring.calibrate(model, [x])
    torch.testing.assert_close(Session(file_to_time(model, x, "cpu"))(x), model(x), atol=0.05, rtol=0)


def test_a_run_that_widens_after_its_checkpoint_opens_again(tmp_path, tiny):
    summary = train(tmp_path, *tiny, "quant=ptq", "quant.max_divergence=1e-12")
    assert summary["exported"]["integer_layers"] == 0
    assert len(checkpoint_of(tmp_path)["paring"]["recipe"]["quant"]["widened"]) == 5
    assert (
        train(tmp_path / "next", *tiny, "weights=null", f"start={tmp_path}", "quant=ptq")["exported"]["integer_layers"]
        == 5
    )


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
@pytest.mark.parametrize(
    ("drop", "low", "kl", "bits", "objection"),
    [(6, 3, 0.05, 7, "6.0 points"), (1, -1, 0.2, 7, "KL of 0.20"), (4, -1, 0.01, 7, None), (6, 3, 0.2, 4, None)],
)
def test_a_large_loss_to_int8_is_no_result_to_ship(drop, low, kl, bits, objection):
    sizes = {"bytes": 9, "macs": 1}
    summary = {
        "config": config_of("quant=ptq"),
        "layers": [{"weight_bits": bits, "activation_bits": 8}],
        "coverage": {"compressed": 1},
        "dense": {"score": 0.9, **sizes},
        "compressed": sizes,
        "exported": {"score": 0.9 - drop / 100, "drop": drop, "drop_low": low, "divergence": kl, "bytes": 1},
    }
    found = reasons_not_to_ship(summary, (0.9, 0.8))
    assert (objection in found[0] and "quant=qat" in found[0]) if objection else not found
