import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paring import ParingError
from paring.algorithms.ranges import choose_range
from paring.algorithms.rounding import compensated_round
from paring.formats.integers import fake_quantize, levels
from paring.layers.quantizers.tensors import ActivationQuantizer

SHAPES = st.lists(st.integers(1, 6), min_size=2, max_size=4)


@given(SHAPES, st.integers(2, 16), st.booleans(), st.integers(-12, 4), st.integers(0, 999))
def test_values_and_gradients_match_torch(shape, bits, signed, exponent, seed):
    """Steps are powers of two, since torch multiplies by the reciprocal where ONNX and Paring divide."""
    torch.manual_seed(seed)
    low, high = levels(bits, signed=signed)
    steps = 2.0 ** (exponent + torch.randint(2, (shape[0],)))
    step = steps.reshape(-1, *[1] * (len(shape) - 1))
    x = (torch.randn(shape) * high * step).requires_grad_()
    ours = fake_quantize(x, step, low, high)
    theirs = torch.fake_quantize_per_channel_affine(x, steps, torch.zeros(shape[0], dtype=torch.int32), 0, low, high)
    assert ours.equal(theirs)
    upstream = torch.randn(shape)
    (gradient,), (expected,) = (torch.autograd.grad(y, x, upstream) for y in (ours, theirs))
    clipped = (x < low * step) | (x > high * step)  # torch lets half a step more through
    assert gradient.equal(expected * ~clipped)


@given(st.integers(2, 8), st.integers(0, 999))
def test_the_step_gets_the_gradient_of_lsq(bits, seed):
    torch.manual_seed(seed)
    low, high = levels(bits, signed=True)
    x, step, upstream = torch.randn(50), torch.tensor(1.5 / high, requires_grad=True), torch.randn(50)
    scaled = (x / step).clamp(low, high)
    by_autograd = (scaled + (scaled.round() - scaled).detach()) * step
    gradients = [torch.autograd.grad(y, step, upstream) for y in (fake_quantize(x, step, low, high), by_autograd)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_moving_average_starts_at_the_first_peak_and_rests_in_evaluation():
    quantizer = ActivationQuantizer(8, "moving_average_abs_max")
    with pytest.raises(ParingError, match="calibrate"):
        quantizer(torch.ones(2))
    quantizer.start(torch.tensor([0.01]))
    assert float(quantizer.scale()) * 127 == pytest.approx(0.01)
    quantizer(torch.tensor([-2.0, 1.0]))
    quantizer.eval()(torch.tensor([100.0]))
    assert float(quantizer.scale()) * 127 == pytest.approx((0.9 * 0.01 + 2) / 1.9)


def test_a_fused_relu_gives_the_values_and_gradients_of_a_relu_and_a_quantizer():
    x = torch.tensor([-1.0, 0.0, 0.001, 3.0, 5.9, 7.0], requires_grad=True)
    fused, plain = (ActivationQuantizer(4, "abs_max", ceiling=ceiling) for ceiling in (6.0, None))
    for quantizer in (fused, plain):
        quantizer.start(torch.ones(1), signed=False)
    outputs = fused(x), plain(torch.nn.functional.relu6(x))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


def test_rounding_is_in_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        y = fake_quantize(torch.tensor([1.0], dtype=torch.bfloat16), torch.tensor(1 / 1001), 0, 4095)
    assert y.dtype == torch.float32 and float(y) == pytest.approx(1.0, abs=1e-6)


def test_percentile_and_mse_ranges_ignore_an_outlier():
    values = torch.cat([torch.randn(20000), torch.tensor([25.0])])[None]
    ranges = {method: choose_range(values, 7, method, percentile=99.9) for method in ("minmax", "percentile", "mse")}
    errors = {key: (fake_quantize(values, r / 7, -7, 7) - values).square().mean() for key, r in ranges.items()}
    assert ranges["minmax"] == 25 and 3 < ranges["percentile"] < 3.6
    assert errors["mse"] <= errors["percentile"] * 1.01 < errors["minmax"] / 5


def test_compensated_rounding_beats_nearest_and_keeps_the_mask():
    x = torch.randn(2, 600, 150) @ torch.randn(2, 150, 150)
    mask = torch.rand(2, 8, 150) > 0.3
    weight = torch.randn(2, 8, 150) * mask
    step = weight.abs().amax(2) / 7
    rounded = compensated_round(weight, x.mT @ x, step, 7, mask)
    nearest = fake_quantize(weight, step[..., None], -7, 7)
    torch.testing.assert_close(rounded, fake_quantize(rounded, step[..., None], -7, 7))
    assert not rounded[~mask].any()
    assert (x @ (rounded - weight).mT).norm() < 0.95 * (x @ (nearest - weight).mT).norm()
