import copy
import warnings
from pathlib import Path

import networks
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from networks import Residual, settled
from running import assert_parity, fullest_group, nonzeros_of, onnx_weights
from safetensors.torch import load_file

import paring
from paring.targets.onnx.runtime import Session, runtime_operators
from paring.targets.patterns import broken_patterns


def exported(path, model, shape=(3, 8, 8), fold="fast", storage="portable", **options):
    """Compress, export and check parity on other inputs, in another batch size."""
    model, x, unseen = settled(model), torch.randn(16, *shape), torch.randn(37, *shape)
    paring.prune_nm(model, example_input=x)
    if fold:
        paring.fold_bn(model, fold)
    paring.quantize(model, example_input=x, **options)
    paring.calibrate(model, [x])
    before = copy.deepcopy(model.train().state_dict())
    paring.export_onnx(model, x, path, weight_storage=storage)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    with torch.no_grad():
        expected = model.eval()(unseen)
    actual = Session(path)(unseen)
    if runtime_operators(path)["MatMulNBits"]:  # which rounds its float input to 8 bits, unless it is told not to
        assert (actual - expected).abs().max() < 0.05 * expected.std()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        actual = torch.tensor(onnxruntime.InferenceSession(path, options).run(None, {"input": unseen.numpy()})[0])
    assert_parity(actual, expected)
    assert not broken_patterns(model, nonzeros_of(path))
    return model


def test_a_residual_network_runs_wholly_on_integers(tmp_path):
    path = tmp_path / "model.onnx"
    exported(path, Residual())
    operators = runtime_operators(path)
    assert Session(path).count_layers() == {"integer_layers": 5, "float_layers": 0}
    assert operators["QLinearAdd"] == operators["QuantizeLinear"] == 1 and not operators["Add"]
    onnx.checker.check_model(path, full_check=True)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}
    assert [fullest_group(weight) for weight in onnx_weights(path)] == [3, 2, 2, 2, 2]
    assert str(Path(networks.__file__).parent).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({}, "uint8"),
        ({"weight_bits": 7}, "int8"),
        ({"weight_bits": 2, "activation_bits": 3}, "int8"),
        ({"weight_bits": 16, "activation_bits": 16, "weight_quantize_type": "abs_max"}, "int16"),
        ({"activation_bits": 11, "weight_quantize_type": "moving_average_abs_max", "fold": "exact"}, "uint8"),
        ({"activation_quantize_type": "abs_max", "activation_bits": 5}, "int8"),
        (
            {"weight_quantize_type": "learned", "activation_quantize_type": "learned", "weight_bits": 4},
            "int8",
        ),
        ({"placement": "inputs", "fold": None}, "uint8"),
        ({"exclude": ["block.downsample.0"], "overrides": {"fc": {"activation_bits": 4}}}, "uint8"),
    ],
)
@pytest.mark.long
def test_every_setting_exports_with_parity_and_cannot_saturate(tmp_path, options, stored):
    with warnings.catch_warnings():
        warnings.simplefilter("error", paring.ParingWarning)
        exported(tmp_path / "model.onnx", Residual(), **options)
    tensors = {tensor.name: tensor for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert onnx.numpy_helper.to_array(tensors["stem.0.weight"]).dtype == stored
    assert np.abs(onnx_weights(tmp_path / "model.onnx")[0]).max() == 2 ** (options.get("weight_bits", 8) - 1) - 1


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
@pytest.mark.parametrize("name", ["Mobile", "PreActivation", "Shared", "Untraceable", "Attending", "signal_net"])
@pytest.mark.long
def test_awkward_structures_export_with_parity(tmp_path, name):
    exported(tmp_path / "model.onnx", getattr(networks, name)(), (4, 12) if name == "signal_net" else (3, 8, 8))


def test_a_branch_on_values_is_not_exported_as_one_path(tmp_path):
    with pytest.raises(paring.ParingError, match="depends on its input's values"):
        exported(tmp_path / "model.onnx", networks.Branching())
    assert not list(tmp_path.iterdir())


def test_an_all_zero_channel_does_not_overflow_its_bias(tmp_path):
    model = Residual()
    model.fc.weight.data[0], model.fc.bias.data[0], model.block.conv1.weight.data[:4] = 0, 7, 0
    exported(tmp_path / "model.onnx", model)
    assert float(Session(tmp_path / "model.onnx")(torch.randn(1, 3, 8, 8))[0, 0]) == pytest.approx(7, rel=1e-4)


def test_a_file_without_the_pattern_is_noticed(tmp_path):
    model = Residual()
    paring.export_onnx(model, torch.randn(1, 3, 8, 8), tmp_path / "dense.onnx")
    paring.prune_nm(model, exclude=["block.*"])
    assert broken_patterns(model, nonzeros_of(tmp_path / "dense.onnx")) == ["fc"]


def test_safetensors_load_into_the_plain_class(tmp_path):
    model, plain, x = settled(Residual()), Residual().eval(), torch.randn(8, 3, 8, 8)
    paring.prune_nm(model)
    paring.fold_bn(model)
    paring.quantize(model, weight_bits=3, activation_bits=16, weight_quantize_type="abs_max")
    paring.calibrate(model, [x])
    paring.export_safetensors(model, tmp_path / "model.safetensors")
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(plain(x), model(x), rtol=0.02, atol=0.02)
    assert paring.check_sparsity(plain.block.conv1.weight)


def test_a_norm_is_not_folded_where_its_parent_looks_in_between(tmp_path):
    class Tapping(networks.Untraceable):
        def forward(self, x):
            tapped = self.stem[0](x if x.shape[-1] > 4 else -x)
            return self.head(tapped + self.body(self.stem[1](tapped)))

    model, x = settled(Tapping()), torch.randn(4, 3, 8, 8)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x), model(x))
