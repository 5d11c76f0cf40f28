import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from networks import PreActivation, Residual, Untraceable, settled
from torch import nn

import paring


@st.composite
def pairs(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    flat = draw(st.booleans())
    conv = (nn.Conv1d if flat else nn.Conv2d)(
        4,
        8,
        3,
        stride=draw(st.integers(1, 2)),
        padding=1,
        dilation=draw(st.integers(1, 2)),
        groups=draw(st.sampled_from([1, 2, 4])),
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "circular"])),
    )
    options = {"affine": draw(st.booleans()), "momentum": draw(st.sampled_from([0.1, None]))}
    model = settled(nn.Sequential(conv, (nn.BatchNorm1d if flat else nn.BatchNorm2d)(8, **options)))
    if options["affine"]:
        model[1].weight.data[:2] = torch.tensor([0.0, -0.7])
    x = torch.randn(3, 4, 9) if flat else torch.randn(3, 4, 7, 7)
    if not flat and draw(st.booleans()):
        model, x = (
            model.to(memory_format=torch.channels_last),
            x.contiguous(memory_format=torch.channels_last),
        )
    return model, x.requires_grad_()


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("phase", ["training", "frozen", "evaluation"])
@given(pairs())
def test_outputs_gradients_and_statistics_match_conv_and_bn(mode, phase, pair):
    plain, x = pair
    folded = copy.deepcopy(plain)
    paring.fold_bn(folded, mode)
    paring.freeze_bn(folded, phase == "frozen")
    plain.train(phase == "training")
    folded.train(phase != "evaluation")
    assert [name for name, _ in folded.named_parameters()] == [name for name, _ in plain.named_parameters()]
    for _ in range(2):
        outputs = plain(x), folded(x)
        upstream = torch.randn_like(outputs[0])
        gradients = [
            torch.autograd.grad(y, [x, *m.parameters()], upstream)
            for y, m in zip(outputs, (plain, folded), strict=True)
        ]
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    state = folded.state_dict()
    torch.testing.assert_close({name: state[name] for name in plain.state_dict()}, dict(plain.state_dict()))


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("kind", ["abs_max", "channel_wise_abs_max", "moving_average_abs_max", "learned"])
def test_quantized_folding_survives_a_zero_gamma_and_writes_to_no_parameter(mode, kind):
    model, x = settled(Residual()), torch.randn(4, 3, 8, 8)
    model.block.bn2.weight.data.zero_()
    paring.fold_bn(model, mode)
    paring.quantize(model, weight_quantize_type=kind)
    paring.calibrate(model, [x])
    before = copy.deepcopy(dict(model.named_parameters()))
    model.train()(x).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.block.bn2.weight.grad.any()
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)


def test_exact_folding_quantizes_the_folded_weight():
    model, x = (
        settled(nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8))),
        torch.randint(16, (5, 4, 6, 6)).float(),
    )
    conv, norm = copy.deepcopy(model)
    paring.fold_bn(model, "exact")
    paring.quantize(model, weight_bits=3, activation_bits=4, weight_quantize_type="abs_max", placement="inputs")
    paring.calibrate(model, [x])
    sigma = (norm.running_var + norm.eps).sqrt()
    weight = conv.weight * (norm.weight / sigma)[:, None, None, None]
    weight = torch.fake_quantize_per_tensor_affine(weight, float(weight.detach().abs().max()) / 3, 0, -3, 3)
    variance, mean = torch.var_mean(conv(x), (0, 2, 3), correction=0)
    spread = (variance + norm.eps).sqrt()
    shift = norm.bias + norm.weight * (conv.bias - mean) / spread
    expected = F.conv2d(x, weight) * (sigma / spread)[:, None, None] + shift[:, None, None]
    torch.testing.assert_close(model.train()(x), expected, rtol=1e-4, atol=1e-4)


def test_pairs_are_found_by_data_flow():
    model = PreActivation()
    paring.fold_bn(model, example_input=torch.randn(2, 3, 8, 8))
    assert [entry["name"] for entry in paring.skipped_layers(model)] == ["branch.0", "end.0"]


def test_the_traceable_parts_of_an_untraceable_model_are_folded():
    model = Untraceable()
    paring.fold_bn(model, example_input=torch.randn(2, 3, 8, 8))
    assert model.stem[0].norm is model.stem[1] and model.body[0].norm is model.body[1]


def test_a_wrong_pair_is_caught():
    with pytest.raises(paring.ParingError, match="would change the model's output"):
        paring.fold_bn(settled(PreActivation()), pairs={"stem": "branch.0"}, example_input=torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize("folded", [False, True])
def test_reestimation_gives_the_statistics_of_the_data_and_changes_nothing_else(folded):
    model, batches = settled(Residual()), [torch.randn(size, 3, 8, 8) + 1 for size in (8, 4)]
    expected = model.stem[0](torch.cat(batches)).mean((0, 2, 3))
    if folded:
        paring.fold_bn(model)
        paring.freeze_bn(model)
    before = copy.deepcopy(model.state_dict())
    paring.reestimate_bn(model, batches)
    torch.testing.assert_close(model.stem[1].running_mean, expected)
    assert all(tensor.equal(before[name]) != ("running" in name) for name, tensor in model.state_dict().items())
    assert not model.stem[1].training and model.stem[1].momentum == 0.1
