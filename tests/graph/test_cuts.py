"""Channels that are tied in unusual ways can be cut, and the smaller model computes what the masked one does."""

from contextlib import suppress

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision.models import SwinTransformer

import paring
from paring.graph.calls import copy_of, probe
from paring.graph.channels.sizes import override_size
from paring.graph.channels.trials import masked
from paring.layers.recipe import recipe_of
from paring.methods.channels.planner import ChannelPlanner

TOKENS = {"input_ids": torch.arange(60).reshape(5, 12) % 50, "attention_mask": torch.ones(5, 12).long().tril(8)}
IMAGES = torch.linspace(-40, 40, 4 * 3 * 32 * 32).sin().reshape(4, 3, 32, 32)


def t5(attention):
    sizes = {"vocab_size": 50, "d_model": 24, "d_ff": 16, "d_kv": 4, "num_layers": 2, "num_heads": 8}
    return transformers.T5EncoderModel(transformers.T5Config(**sizes, attn_implementation=attention))


def one_key_head(attention):
    sizes = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1, "use_cache": False, "attn_implementation": attention}
    return transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.conv = nn.Linear(6, 8 * 16), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 3, 2, 2)

    def forward(self, z):
        return self.conv(self.norm(self.fc(z).view(-1, 8, 4, 4)).relu())


def unflattening():
    return nn.Sequential(nn.Linear(6, 8 * 16), nn.ReLU(), nn.Unflatten(1, (8, 4, 4)), nn.Conv2d(8, 3, 3))


CASES = {
    "t5": (lambda: t5("eager"), TOKENS, "encoder.block.1.layer.0.SelfAttention.q"),
    "one key head": (lambda: one_key_head("eager"), TOKENS, "layers.0.self_attn.q_proj"),
    "one key head, fused": (lambda: one_key_head("sdpa"), TOKENS, "layers.0.self_attn.q_proj"),
    "swin": (lambda: SwinTransformer([4, 4], 24, [2], [4], [4, 4], num_classes=3), IMAGES, "features.1.1.attn.qkv"),
    "beit": (
        lambda: timm.models.Beit(32, 8, num_classes=3, embed_dim=24, depth=1, num_heads=4, use_rel_pos_bias=True),
        IMAGES,
        "blocks.0.attn.qkv",
    ),
    "view": (Generator, IMAGES[0, 0, :, :6], "fc"),
    "unflatten": (unflattening, IMAGES[0, 0, :, :6], "0"),
}


@pytest.mark.parametrize("case", CASES)
def test_half_of_the_channels_go(case):
    build, example, name = CASES[case]
    model = build().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    width, planner = len(model.get_submodule(name).weight), ChannelPlanner(model, example, round_to=1)
    counts, whole = planner.rounded(dict.fromkeys(planner.order, 0.5)), copy_of(model)
    with masked(whole, planner.cuts(counts)):
        expected = probe(whole, example)
    planner.cut(counts)
    assert len(model.get_submodule(name).weight) == width // 2, recipe_of(model).get("skipped")
    torch.testing.assert_close(probe(model, example), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(probe(whole, example), expected, atol=1e-2)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_the_cut_is_refitted_and_exports(tmp_path, case):
    build, example, name = CASES[case]
    width = len((model := build().eval()).get_submodule(name).weight)
    paring.prune_channels(model, example, sparsity=0.5, round_to=1, score="obs", refit_on=[example])
    paring.export_onnx(model, example, tmp_path / "model.onnx")  # which checks the file against the model
    assert len(model.get_submodule(name).weight) == width // 2


def test_a_size_is_still_overridden_after_the_forward_has_caught_an_inner_modules_error():
    class FallingBack(nn.Module):
        def __init__(self):
            super().__init__()
            self.fast = nn.Linear(5, 5)

        def forward(self, x):
            with suppress(RuntimeError):
                x = self.fast(x)
            return x.view(-1, 8)

    override_size(model := FallingBack(), 0, 1, 4)
    assert model(torch.ones(2, 4)).shape == (2, 4)
