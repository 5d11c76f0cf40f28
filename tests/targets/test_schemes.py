"""Each scheme and target: the file computes what training simulated, with the kernels that it is meant for."""

import subprocess
import sys

import networks
import numpy as np
import onnx
import pytest
import timm
import torch
from networks import Residual, settled
from running import assert_parity, backend, nonzeros_of
from torch import nn

import paring
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.packing import packed
from paring.targets.onnx.runtime import Session, runtime_operators
from paring.targets.patterns import broken_patterns, stored_sparsity
from paring.targets.tensorrt.backend import require_rules

pytestmark = pytest.mark.filterwarnings("error::paring.ParingWarning", "ignore:prune reached only")
X, UNSEEN = torch.randn(2, 48, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TUNED = {"weight_bits": 7, "placement": "auto", "activation_grid": "auto"}
FIXED = {"weight_quantize_type": "fixed", "activation_quantize_type": "fixed"}


def quantized(model, *, prune=False, **options):
    settled(model)
    next((m for m in model.modules() if isinstance(m, nn.BatchNorm2d)), nn.BatchNorm2d(2)).weight.data[::2] *= -1
    if prune:
        paring.prune_nm(model, example_input=X)
    paring.fold_bn(model, example_input=X)
    paring.quantize(model, example_input=X, **options)
    paring.calibrate(model, [X])
    return model


def written(model, tmp_path):
    paring.export_onnx(model, X, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def timm_block():
    act = {"act_layer": nn.SiLU, "se_layer": timm.models._efficientnet_blocks.SqueezeExcite}
    block = timm.models._efficientnet_blocks.InvertedResidual(16, 16, exp_ratio=2, **act)
    return nn.Sequential(networks.conv_bn(3, 16), block, networks.head(16, 3))


@pytest.mark.parametrize("make", [networks.hard_gated, networks.soft_gated, timm_block])
@pytest.mark.parametrize("rules", [{}, FIXED])
@pytest.mark.long
def test_gated_networks_never_leave_the_integers(tmp_path, make, rules):
    model = quantized(make(), **TUNED, **rules)
    operators = runtime_operators(path := written(model, tmp_path))
    assert operators["QuantizeLinear"] == 1 and operators["QLinearMul"] >= 3
    assert not {"DequantizeLinear", "Conv", "Mul", "Sigmoid", "HardSigmoid", "HardSwish"} & operators.keys()
    assert_parity(Session(path)(UNSEEN), model(UNSEEN))


@pytest.mark.parametrize("make", [networks.hard_gated, timm_block])
def test_gates_train_and_load_again(tmp_path, make):
    model = quantized(make(), **TUNED).train()
    model(X).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.dim() > 1)
    paring.save(model, tmp_path / "saved.ckpt")
    assert paring.load(tmp_path / "saved.ckpt", make())(UNSEEN).equal(model.eval()(UNSEEN))


def test_a_zero_point_halves_the_error_of_a_one_sided_tensor():
    x, errors = torch.rand(4096, 1) * 8 - 0.25, []
    for grid in ("symmetric", "asymmetric"):
        model = nn.Sequential(nn.Linear(1, 1))
        paring.quantize(model, activation_grid=grid)
        paring.calibrate(model, [x])
        quantizer = model[0].input_quantizer.eval()
        assert quantizer(torch.zeros(1)) == 0
        errors.append(float((quantizer(x) - x).abs().max()))
    assert errors == pytest.approx([7.75 / 127 / 2, 7.75 / 247 / 2], rel=0.02)


@pytest.mark.parametrize("make", [Residual, networks.hard_gated, networks.soft_gated])
@pytest.mark.parametrize("runtime", ["openvino", "tensorrt"])
@pytest.mark.long
def test_other_targets_compute_what_was_simulated(tmp_path, make, runtime):
    model = quantized(make(), prune=True, runtime=runtime, **TUNED)
    session = backend(runtime).open_graph(path := written(model, tmp_path))
    assert_parity(session(UNSEEN), model(UNSEEN))
    assert not broken_patterns(model, nonzeros_of(path))
    if runtime == "openvino":
        assert session.count_layers()["float_layers"] == 0 < session.count_layers()["integer_layers"]
    else:
        stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
        assert {array.dtype.name for array in stored} <= {"float32", "int8", "int64"}
        assert not any(array.any() for array in stored if array.dtype == np.int8 and array.ndim < 2)


def test_tensorrts_rules_reject_the_file_for_a_cpu(tmp_path):
    graph = onnx.load(written(quantized(Residual(), activation_bits=6), tmp_path)).graph
    with pytest.raises(paring.ParingError, match="would reject") as refusal:
        require_rules(graph)
    rules = str(refusal.value).split("; ")
    assert len(rules) == 3 and "int8" in rules[0]


@pytest.mark.parametrize("options", [{"activation_bits": 4}, {"symmetric": False}, {"activation_grid": "asymmetric"}])
def test_tensorrt_refuses_grids_that_it_cannot_run(options):
    with pytest.raises(paring.ParingError, match=f"TensorRT.*{next(iter(options))}"):
        paring.quantize(Residual(), runtime="tensorrt", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"activation_bits": None},
        {"activation_bits": None, "weight_bits": 4, "group_size": 6, "symmetric": False, **FIXED},
        {"activation_bits": None, "weight_bits": 3, "group_size": 8, "prune": True},
        {"activation_bits": None, "weight_bits": 8, "symmetric": False, "prune": True},
        {"weight_bits": 4, "group_size": 8, "symmetric": False, "weight_quantize_type": "learned"},
        {"overrides": {"block.conv1": {"activation_bits": None}}},
        {"activation_bits": None, "weight_bits": 4, "group_size": 8, "symmetric": False, "runtime": "openvino"},
    ],
    ids=str,
)
@pytest.mark.long
def test_groups_zero_points_and_weights_only(tmp_path, options):
    model = quantized(Residual(), **options)
    path, expected = written(model, tmp_path), model(UNSEEN)
    actual = backend(options.get("runtime", "cpu")).open_graph(path)(UNSEEN)
    if runtime_operators(path)["MatMulNBits"]:  # which rounds its input to 8 bits
        assert (actual - expected).abs().max() < 0.05 * expected.std()
    else:
        assert_parity(actual, expected)
    zeros = paring.compressed_share(model)["zeros"]
    assert not broken_patterns(model, nonzeros_of(path))
    assert stored_sparsity(model, nonzeros_of(path)) == pytest.approx(zeros, abs=0.02 if options.get("prune") else 1e-9)
    weight, size = model.block.conv2.deployed().weight, options.get("group_size", 32)
    assert max(len(group.unique()) for group in weight[0, :, 0, 0].split(size)) <= 2 ** options.get("weight_bits", 8)
    assert path.stat().st_size < 0.9 * 4 * sum(parameter.numel() for parameter in model.parameters())


def test_each_group_spans_its_own_range():
    model = nn.Sequential(nn.Linear(8, 1))
    model[0].weight.data = torch.tensor([[-1.0, 2, 1, 2, 100, 100, 200, 300]])
    paring.quantize(model, weight_bits=2, activation_bits=None, group_size=4, symmetric=False)
    paring.calibrate(model, [torch.ones(1, 8)])
    torch.testing.assert_close(model[0].deployed().weight, model[0].weight)


@pytest.mark.parametrize(
    "options",
    [{"group_size": 32, "symmetric": False}, {"group_size": 16, "weight_bits": 2}, {}, {"weight_bits": 8}],
    ids=str,
)
@pytest.mark.long
def test_weights_only_products_run_as_matmulnbits(tmp_path, options):
    width = 2048 if options.get("weight_bits") == 8 else 80
    model = nn.Sequential(nn.Flatten(2), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64))
    paring.quantize(model, **{"weight_bits": 4, "activation_bits": None, **options})
    paring.calibrate(model, [X])
    operators = runtime_operators(path := written(model, tmp_path))
    assert operators["MatMulNBits"] == 2 and not operators["DequantizeLinear"]
    assert (Session(path)(UNSEEN) - model(UNSEEN)).abs().max() < 0.05 * model(UNSEEN).std()
    if options.get("weight_bits") == 2:
        assert runtime_operators(paring.export_packed(path, X)) == operators


@pytest.mark.parametrize(("bits", "packed"), [(4, 2), (7, 0)])
def test_no_weight_is_dequantized_on_every_call_before_an_activation_or_in_attention(bits, packed):
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 48), nn.Flatten(), nn.ReLU()).eval()
    plain = nn.Sequential(nn.Flatten(), nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 8), nn.Tanh())
    x, found = torch.randn(2, 4, 32), []
    for network in (model, plain):
        paring.quantize(network, weight_bits=bits, activation_bits=None)
        paring.calibrate(network, [x])
        found.append(runtime_operators(file_to_time(network, x, "cpu")))
    assert [operators["DequantizeLinear"] for operators in found] == [0, 0] and found[1]["MatMulNBits"] == packed


@pytest.mark.parametrize(
    ("sparsity", "options", "bits"),
    [
        (0.9, None, 4.2),
        (0.5, {"weight_bits": 7}, 4.5),
        (0.5, {"weight_bits": 8}, 5),
        (0, {"weight_bits": 4}, 4),
        (0, {"weight_bits": 3, "activation_bits": None, "symmetric": False}, 3),
        (0, {"weight_bits": 11}, 11),
        (0.7, {"weight_bits": 5, "runtime": "openvino"}, 5),
    ],
    ids=str,
)
@pytest.mark.long
def test_a_packed_file_takes_its_bits_and_runs_the_same_kernels(tmp_path, sparsity, options, bits):
    model = Residual().eval()
    if sparsity:
        paring.prune_magnitude(model, sparsity, scope="uniform")
    path = written(model if options is None else quantized(model, **options), tmp_path)
    small = paring.export_packed(path, X)
    weights = [t for t in onnx.load(path).graph.initializer if len(t.dims) > 1 and ".weight" in t.name]
    rest = path.stat().st_size - sum(len(tensor.raw_data) for tensor in weights)
    assert small.stat().st_size < rest + sum(np.prod(t.dims) for t in weights) * bits / 8 + 2500
    onnx.checker.check_model(small, full_check=True)
    assert {node.domain for node in onnx.load(small).graph.node} == {""}
    assert runtime_operators(small) == runtime_operators(path)
    assert Session(small)(UNSEEN).equal(Session(path)(UNSEEN))
    assert (backend("openvino").open_graph(small)(UNSEEN) - Session(path)(UNSEEN)).abs().max() < 0.02


@pytest.mark.long
def test_nothing_is_packed_where_it_saves_little_or_changes_an_output(tmp_path, monkeypatch):
    assert paring.export_packed(written(Residual(), tmp_path), X) is None
    other = onnx.load(written(quantized(Residual(), weight_bits=3), tmp_path))
    monkeypatch.setattr("paring.targets.onnx.packed_file.packed", lambda *_, **__: packed(other))
    with pytest.warns(paring.ParingWarning, match="same outputs"):
        assert paring.export_packed(written(quantized(Residual(), weight_bits=3), tmp_path), X) is None
    assert not (tmp_path / "model.packed.onnx").exists()


@pytest.mark.long
def test_a_signal_is_handled_after_openvino_sessions_have_closed(tmp_path):
    program = """
import signal, sys
from paring.targets.openvino.backend import OpenVinoSession
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
first, second = OpenVinoSession(sys.argv[1]), OpenVinoSession(sys.argv[1])
del first, second
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", program, written(Residual().eval(), tmp_path)]).returncode == 143
