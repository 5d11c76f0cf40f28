import gguf
import pytest
import torch

from paring.calibration.blockwise.layer_fits import LayerRounding, LayerStats
from paring.formats.ggml import GGML_TYPES, packed_rows


def awkward_weight():
    weight = torch.randn(12, 512) * torch.logspace(-4, 1, 12)[:, None] * torch.rand(512).square()
    weight[1], weight[2, :256], weight[3], weight[4], weight[5, 7] = 0, 0, weight[3].abs(), -weight[4].abs(), 30
    return weight


@pytest.mark.parametrize("name", GGML_TYPES)
def test_gguf_dequantizes_exactly_what_was_simulated(name):
    kind, weight, x = GGML_TYPES[name], awkward_weight(), torch.randn(600, 512) @ torch.randn(512, 512)
    stats, kept, errors = LayerStats(x.T @ x / 600, 0.01, 600), torch.ones(12, 512, dtype=torch.bool), []
    for rounding in (
        LayerRounding(kind, "nearest", False),
        LayerRounding(kind, "nearest", True),
        LayerRounding(kind, "sequential", True),
    ):
        coded = rounding.apply(weight, kept, stats)
        errors.append(((coded.weight() - weight)[6:] @ x.T).square().mean())
        coded = coded.rescaled(torch.rand_like(coded.parts["scales"]) / 10 + 0.95)
        packed = packed_rows(coded).numpy()
        assert packed.nbytes == kind.bytes_for(12, 512)
        assert torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType[kind.title])).equal(coded.weight())
    assert errors[0] > errors[1] > 1.3 * errors[2]


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0"])
def test_the_scales_lose_less_than_ggufs_own(name):
    kind, weight, code = GGML_TYPES[name], torch.randn(32, 256), gguf.GGMLQuantizationType[name.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), code), code))
    assert (kind.coded(weight, kind.fitted(weight, torch.ones(256))).weight() - weight).norm() < (
        theirs - weight
    ).norm()


@pytest.mark.parametrize("name", [name for name, kind in GGML_TYPES.items() if kind.has_zero])
def test_pruned_weights_stay_zero(name):
    x, kept = torch.randn(600, 256) @ torch.randn(256, 256), torch.rand(8, 256) < 0.5
    coded = LayerRounding(GGML_TYPES[name], "sequential", True).apply(
        torch.randn(8, 256) * kept, kept, LayerStats(x.T @ x, 0.01, len(x))
    )
    assert not coded.weight()[~kept].any()
