"""Leaving the first layers in float where integers do not pay."""

import json
from collections import Counter

import networks
import onnx
import pytest
import torch
from networks import settled
from running import assert_parity
from torch import nn

import paring
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish
from paring.layers.recipe import recipe_of
from paring.targets.onnx.float_prefix import best_of
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.runtime import Session, runtime_operators

X = torch.randn(4, 3, 128, 128, generator=torch.Generator().manual_seed(0))
USUAL = {"weight_bits": 7, "placement": "auto", "activation_grid": "auto", "rounding": "nearest"}


def mobile():
    """Five layers, whose maps shrink after the first and the third."""
    torch.manual_seed(0)
    convs = nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, 2, 1, groups=32)
    layers = [layer for conv in (*convs, nn.Conv2d(32, 16, 1)) for layer in (conv, nn.ReLU())]
    return nn.Sequential(*layers, networks.head(16, 3)).eval()


def quantized(model, cache, x=X, **options):
    methods = [paring.PTQ(**USUAL | options)]
    begin(methods, model, Context(lambda: [x], lambda _: [], trains=False, scratch=cache))
    finish(methods)
    return model


def in_float(model):
    return recipe_of(model)["quant"].get("float_layers", 0)


@pytest.mark.parametrize(
    ("times", "errors", "best"),
    [
        ([1.0, 1.2, 1.3, 2.0], [1.0, 0.9, 0.8], 0),
        ([1.0, 0.9, 1.0, 2.0], [1.0, 1.0, 1.0], 1),
        ([1.0, 1.0, 1.05, 2.0], [1.0, 1.0, 0.2], 2),
        ([1.0, 1.0, 1.05, 1.02], [1.0, 1.1, 0.2], 0),
        ([1.3, 1.2, 1.1, 1.0], [1.0, 0.9, 0.8], 3),
    ],
)
def test_the_choice_weighs_time_and_error_and_is_never_slower_than_float(times, errors, best):
    assert best_of(times, errors) == best


@pytest.mark.processes
def test_the_kept_times_decide_and_the_file_stores_every_weight_as_integers(tmp_path):
    quantized(mobile(), tmp_path)
    (path,) = tmp_path.glob("timings-*.json")
    ((key, times),) = json.loads(path.read_text()).items()
    assert len(times) == 4
    for times, count in (([1, 9, 9, 5], 0), ([9, 1, 9, 5], 1), ([9, 9, 9, 5], 5), ([9, 9, 1, 5], 3)):
        path.write_text(json.dumps({key: times}))
        model = quantized(mobile(), tmp_path)
        assert in_float(model) == count
    paring.export_onnx(model, X, file := tmp_path / "model.onnx")
    assert Session(file).count_layers() == {"integer_layers": 2, "float_layers": 3}
    weights = [tensor for tensor in onnx.load(file).graph.initializer if tensor.name.endswith(".weight")]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.INT8] * 5
    assert_parity(Session(file)(X), model(X))
    paring.save(model, tmp_path / "saved.ckpt")
    assert paring.load(tmp_path / "saved.ckpt", mobile())(X).equal(model(X))


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X[..., :8, :8], {}),
        (X, {"float_layers": 0}),
        (X, {"placement": "tensors"}),
        (X, {"activation_bits": 4}),
        (X, {"overrides": {"0": {"activation_bits": 8}}}),
    ],
)
def test_tiny_networks_and_settings_of_the_user_are_not_timed(tmp_path, x, options):
    assert in_float(quantized(mobile(), tmp_path, x, **options)) == 0
    assert not list(tmp_path.glob("timings-*"))


def tokens():
    """No conv, and little arithmetic for each of many values."""
    return nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).eval()


@pytest.mark.parametrize(("times", "count"), [([0.05, 0.09], 0), ([0.06, 0.05], 0), ([0.09, 0.05], 5)])
def test_a_small_network_is_left_in_float_only_if_integers_clearly_lose(tmp_path, monkeypatch, times, count):
    monkeypatch.setattr("paring.targets.onnx.float_prefix.file_to_time", lambda *_: b"")
    monkeypatch.setattr("paring.targets.onnx.float_prefix.latencies_ms", lambda files, *_, **__: times[: len(files)])
    assert in_float(quantized(mobile(), tmp_path, X[..., :32, :32])) == count


def test_narrow_linear_layers_are_timed_if_a_call_holds_many_positions(tmp_path):
    quantized(tokens(), tmp_path)
    assert not list(tmp_path.glob("timings-*"))
    quantized(tokens(), tmp_path, latency_batch=4)
    (path,) = tmp_path.glob("timings-*.json")
    assert [len(times) for times in json.loads(path.read_text()).values()] == [2]


def test_a_timing_that_fails_says_so_and_leaves_every_layer_on_integers(tmp_path, monkeypatch):
    monkeypatch.setattr("paring.targets.onnx.float_prefix.file_to_time", lambda *_: 1 / 0)
    with pytest.warns(paring.ParingWarning, match="timing failed: division by zero. Set quant.float_layers"):
        assert in_float(quantized(mobile(), tmp_path)) == 0


def test_a_deep_network_is_timed_however_small_its_maps(tmp_path):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(16)), networks.head(3, 3)).eval()
    quantized(model, tmp_path, X[..., :4, :4])
    assert list(tmp_path.glob("timings-*"))


def test_convs_with_few_outputs_are_timed_however_many_macs_they_do(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 6, 7), nn.MaxPool2d(2), nn.Conv2d(6, 12, 7), networks.head(12, 3)).eval()
    quantized(model, tmp_path, X[..., :32, :32])
    assert list(tmp_path.glob("timings-*"))


def test_a_network_of_wide_convs_is_not_timed(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 32, 3), networks.head(32, 3)).eval()
    assert in_float(quantized(model, tmp_path)) == 0
    assert not list(tmp_path.glob("timings-*"))


def test_a_quantized_model_keeps_its_count_unless_another_is_asked_for(tmp_path):
    x = X[..., :16, :16]
    model = quantized(mobile(), tmp_path, x, float_layers=2)
    for count in (None, 2, 0, 3):
        (method := paring.PTQ(**USUAL, float_layers=count)).attach(model, Context(lambda: [x], lambda _: []))
        assert method.explains_model() == (count in (None, 2))


@pytest.mark.processes
@pytest.mark.parametrize("count", [0, 2])
def test_the_file_that_is_timed_runs_the_kernels_of_the_one_that_ships(tmp_path, count):
    x = X[:1, :, :8, :8]
    model = quantized(settled(networks.hard_gated()), tmp_path, x, float_layers=count)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    timed, shipped = map(runtime_operators, (file_to_time(model, x, "cpu"), tmp_path / "model.onnx"))
    assert timed["QLinearConv"] == 6 - count
    assert (timed - shipped) + (shipped - timed) <= Counter(Flatten=1, Reshape=1, Squeeze=1)
