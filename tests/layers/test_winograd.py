import platform

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paring.analysis.kernels import winograd

NARROWER = [["-mno-avx512f"], ["-mno-avx"]] if platform.machine() == "x86_64" else []


@pytest.mark.parametrize("flags", [[], *NARROWER], ids=str)
def test_it_equals_a_direct_conv_at_every_size_and_vector_width(compiler, monkeypatch, flags):
    monkeypatch.setattr(winograd, "_FLAGS", winograd._FLAGS + flags)
    channels, sides = st.sampled_from([16, 32, 48, 64, 96, 128]), st.integers(1, 19)

    @given(st.integers(1, 7), channels, channels, sides, sides, st.booleans(), st.booleans(), st.integers(0, 2))
    def check(images, inputs, outputs, height, width, biased, relu, added):
        x, weight = torch.randn(images, inputs, height, width), torch.randn(outputs, inputs, 3, 3) / (3 * inputs**0.5)
        bias = torch.randn(outputs) if biased else None
        addend = [None, torch.randn(images, outputs, height, width), torch.randn(outputs, 1, 1)][added]
        expected = F.conv2d(x.double(), weight.double(), bias.double() if biased else None, padding=1)
        expected = expected + addend if added else expected
        actual = winograd.convolve(x, winograd.spread_weight(weight), bias, addend, relu=relu)
        torch.testing.assert_close(actual.double(), expected.relu() if relu else expected, rtol=0, atol=2e-5)

    check()


def test_the_relu_does_not_hide_a_nan_and_other_images_stay_clean(compiler):
    x = torch.randn(3, 16, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    result = winograd.convolve(x, winograd.spread_weight(torch.randn(16, 16, 3, 3)), None, None, relu=True)
    assert result[0, :, 0, 0].isnan().all() and result[1:].isfinite().all()


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": torch.ones(2, 32, 4, 4)},
        {"x": torch.ones(2, 16, 0, 4)},
        {"x": torch.ones(2, 16, 4, 4).half()},
        {"x": torch.ones(2, 16, 4, 4, device="meta")},
        {"weight": torch.ones(6, 6, 16, 8)},
        {"bias": torch.ones(8)},
        {"addend": torch.ones(2, 16, 2, 2)},
        {"addend": torch.ones(2, 16, 4, 4).bool()},
    ],
)
def test_tensors_that_do_not_fit_never_reach_the_kernel(compiler, wrong):
    right = {"x": torch.ones(2, 16, 4, 4), "weight": torch.ones(6, 6, 16, 16), "bias": None, "addend": None}
    assert winograd.convolve(**right, relu=False).shape == (2, 16, 4, 4)
    with pytest.raises(RuntimeError):
        winograd.convolve(**right | wrong, relu=False)


@pytest.mark.parametrize(
    "other",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"out_channels": 24}],
    ids=str,
)
def test_other_convs_are_left_alone(compiler, other):
    plain, x = {"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1}, torch.ones(1, 32, 8, 8)
    assert winograd.suits(nn.Conv2d(**plain), x) and not winograd.suits(nn.Conv2d(**plain | other), x)


def test_with_nowhere_to_build_no_conv_suits(compiler, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert not winograd.suits(nn.Conv2d(16, 16, 3, padding=1), torch.ones(1, 16, 8, 8))
