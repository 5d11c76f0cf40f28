"""Evening out the channels of a conv network's tensors, in the simulation and in each target's file."""

import networks
import pytest
import torch
import torch.nn.functional as F
from networks import conv_bn, head, settled
from running import backend
from torch import nn

import paring
from paring.layers.placement import placement_of
from paring.plugins.registry import TARGETS
from paring.targets.graphs import Graph
from paring.targets.onnx.runtime import runtime_operators

X = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(1))
NEW = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(2))


def uneven(activation, groups=16):
    """A few channels are a hundred times the others, and the layer after them undoes that, as in trained networks."""
    torch.manual_seed(0)
    model = settled(
        nn.Sequential(
            conv_bn(3, 16, 1), activation(), conv_bn(16, 16, groups=groups), nn.ReLU(), nn.Conv2d(16, 8, 1, bias=False)
        )
    )
    with torch.no_grad():
        model[0][1].weight[:2] *= 100
        model[0][1].bias[:2] *= 100
        if groups == 16:
            model[2][0].weight[:2] /= 100
        else:
            model[2][0].weight[: 16 // groups, :2] /= 100
    return model


def quantized(model, smoothing=True, runtime="cpu", **options):
    paring.fold_bn(model, example_input=X)
    options = {"placement": "auto", "activation_grid": "auto", "weight_bits": 7, **options}
    paring.quantize(model, example_input=X, smoothing=smoothing, runtime=runtime, **options)
    paring.calibrate(model, [X])
    return model


def off(actual, expected):
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


def file_of(model, folder, runtime="cpu"):
    backend(runtime).write_graph(Graph(model, X[:2]), path := folder / TARGETS[runtime].file_name)
    return path


@pytest.mark.parametrize(
    ("activation", "groups", "runtime"),
    [
        (nn.ReLU, 16, "cpu"),
        (nn.ReLU, 2, "cpu"),
        (nn.Hardswish, 16, "cpu"),
        (nn.SiLU, 16, "cpu"),
        (nn.GELU, 16, "cpu"),
        (nn.SiLU, 16, "openvino"),
        (nn.SiLU, 1, "tensorrt"),
    ],
)
def test_small_channels_keep_their_levels_in_the_file(tmp_path, activation, groups, runtime):
    expected = uneven(activation, groups)(NEW)
    plain, even = (quantized(uneven(activation, groups), smoothing, runtime) for smoothing in (False, True))
    shipped = backend(runtime).open_graph(file_of(even, tmp_path, runtime))(NEW)
    assert off(shipped, expected) < 0.3 * off(plain(NEW), expected)
    assert off(shipped, even(NEW)) < 0.2 * off(even(NEW), expected)


def test_the_cuda_target_evens_out_the_input_of_a_pointwise_conv(tmp_path):
    def network():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval()
        model[0].weight.data[:2] *= 100
        model[2].weight.data[:, :2] /= 100
        return model

    plain, even = (quantized(network(), smoothing, "cuda", weight_bits=8) for smoothing in (False, True))
    shipped = backend("cuda").open_graph(file_of(even, tmp_path, "cuda"))(NEW).cpu()
    assert off(shipped, network()(NEW)) < 0.3 * off(plain(NEW), network()(NEW))


@pytest.mark.parametrize(("activation", "added"), [(nn.ReLU, {}), (nn.SiLU, {"QLinearMul": 1})])
def test_factors_cost_no_operator_across_a_relu_and_one_on_integers_at_a_gate(tmp_path, activation, added):
    plain, even = (
        runtime_operators(file_of(quantized(uneven(activation), smoothing), tmp_path)) for smoothing in (False, True)
    )
    assert even - plain == added and even["QLinearConv"] == 3


def test_a_relu6_still_clips_where_channels_have_factors():
    model = quantized(uneven(nn.ReLU6))
    quantizer = model[2][0].input_quantizer
    assert quantizer.has_factors and quantizer(torch.full((1, 16, 1, 1), 50.0)).max() <= 6 + 1e-5


class Reading(nn.Module):
    """The uneven tensor also goes to `other`."""

    def __init__(self, other):
        super().__init__()
        self.body, self.other = uneven(nn.ReLU), other

    def forward(self, x):
        inner = self.body[1](self.body[0](x))
        return self.body[4](self.body[3](self.body[2](inner))), self.other(inner)


@pytest.mark.parametrize(
    "other",
    [lambda x: x, lambda x: x.mean(1), lambda x: x.transpose(1, 2), lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)), torch.sin],
)
def test_a_tensor_that_something_else_reads_keeps_its_true_values(other):
    groups = placement_of(quantized(Reading(other).eval()))["factor_groups"]
    assert [name for group in groups for name in group["writers"]] == ["body.2.0"]


def test_a_hook_sees_true_values_in_the_file(tmp_path):
    model = uneven(nn.ReLU)
    model[0].register_forward_hook(lambda module, args, output: output + 1)
    assert "factor_groups" not in placement_of(quantized(model))


@pytest.mark.parametrize("network", [networks.Residual, networks.hard_gated, networks.soft_gated])
def test_adds_poolings_and_gates_share_their_factors_with_the_file(tmp_path, network):
    model = settled(network())
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data[::4] *= 6
    groups = placement_of(quantized(model))["factor_groups"]
    assert any(
        len(group["quantizers"]) > 2 and model.get_submodule(group["quantizers"][0]).has_factors for group in groups
    )
    assert off(backend("cpu").open_graph(file_of(model, tmp_path))(NEW), model(NEW)) < 0.01


def test_training_goes_through_the_factors_and_a_saved_model_keeps_them(tmp_path):
    def network():
        return nn.Sequential(uneven(nn.SiLU), head(8, 3)).eval()

    model, reference = quantized(network()), network().train()
    model.train()(X).square().mean().backward()
    reference(X).square().mean().backward()
    assert off(model[0][2][0].weight.grad[2:], reference[0][2][0].weight.grad[2:]) < 0.3
    paring.save(model.eval(), tmp_path / "saved.ckpt")
    assert paring.load(tmp_path / "saved.ckpt", network()).eval()(NEW).equal(model(NEW))
