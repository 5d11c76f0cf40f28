import copy

import pytest
import torch
from networks import Mobile, PreActivation, Residual, Shared, conv_bn, head, settled
from torch import nn
from torchvision.models import SwinTransformer

import paring
from paring.layers.macs import layer_macs
from paring.layers.recipe import recipe_of
from paring.models.cifar_resnet import resnet20


@pytest.fixture
def x():
    return torch.randn(4, 3, 8, 8)


def shuffling():
    return nn.Sequential(conv_bn(3, 16), nn.ChannelShuffle(2), conv_bn(16, 16), nn.ReLU(), head(16, 3))


def flattening():
    return nn.Sequential(
        conv_bn(3, 16, stride=2), nn.PReLU(16), nn.Flatten(), nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 3)
    )


@pytest.mark.parametrize("make", [Residual, Mobile, PreActivation, resnet20, shuffling, flattening])
def test_the_shrunk_model_equals_the_masked_one_and_loads_again(tmp_path, x, make):
    model = settled(make())
    masked = copy.deepcopy(model)
    paring.prune_channels(model, x, sparsity=0.5, round_to=4)
    for name, sides in recipe_of(model)["channels"][0].items():
        if "in" in sides:  # silenced where they are read, so that a BN's shift goes too
            gone = torch.tensor(sides["in"])
            masked.get_submodule(name).register_forward_pre_hook(
                lambda _, args, gone=gone: args[0].index_fill(1, gone, 0)
            )
    torch.testing.assert_close(model(x), masked(x), rtol=1e-4, atol=1e-5)
    assert sum(p.numel() for p in model.parameters()) < sum(p.numel() for p in masked.parameters())
    paring.save(model, tmp_path / "small.ckpt")
    assert paring.load(tmp_path / "small.ckpt", make())(x).equal(model(x))


def test_depthwise_grouped_and_one_channel_convs_keep_their_kind(x):
    model = Mobile()
    paring.prune_channels(model, x, sparsity=0.5, round_to=4)
    shapes = [(c.in_channels, c.out_channels, c.groups) for c in (model.depthwise[0], model.grouped[0], model.single)]
    assert shapes == [(8, 8, 8), (8, 8, 2), (8, 1, 1)] and model.mix[0].in_channels == 17


def test_what_cannot_be_cut_safely_is_listed(x):
    model = resnet20()
    paring.prune_channels(model, x, sparsity=0.5)
    skipped = {entry["name"] for entry in paring.skipped_layers(model)}
    assert skipped == {"conv1", "linear", *(f"layer{i}.{j}.conv2" for i in (1, 2, 3) for j in range(3))}


@pytest.mark.parametrize("score", ["l1", "bn_scale", "taylor"])
def test_a_mac_target_is_met_with_round_widths_and_dead_channels_go_first(x, score):
    model = settled(Residual())
    for tensor in (model.block.conv1.weight, model.block.bn1.weight, model.block.bn1.bias):
        tensor.data[8:16] = 0
    before = layer_macs(model, x)[1]
    paring.prune_channels(model, x, macs=0.5, score=score, batches=[(x, torch.tensor([0, 1, 2, 0]))])
    assert 0.3 < layer_macs(model, x)[1] / before <= 0.5
    assert all(module.out_channels % 8 == 0 for module in model.modules() if isinstance(module, nn.Conv2d))
    assert set(range(8, 16)) <= set(recipe_of(model)["channels"][0]["block.conv1"]["out"])


@pytest.mark.parametrize("make", [Residual, Mobile])
def test_refitting_brings_the_shrunk_model_nearer_the_dense_one(make):
    dense, (unseen, *batches) = settled(make()), torch.randn(5, 64, 3, 8, 8) + torch.randn(5, 64, 3, 1, 1)
    errors = []
    for refit_on in (batches, ()):
        model = copy.deepcopy(dense)
        paring.prune_channels(model, unseen, sparsity=0.5, round_to=4, refit_on=refit_on)
        errors.append((model(unseen) - dense(unseen)).norm())
    assert errors[0] < 0.5 * errors[1]


def test_an_unreachable_target_says_how_far_cuts_go(x):
    with pytest.raises(paring.ParingError, match=r"at least 0\.306"):
        paring.prune_channels(resnet20(), x, macs=0.05)


def test_shared_weights_are_not_cut(x):
    with pytest.raises(paring.ParingError, match="shares its weight"):
        paring.prune_channels(Shared(), x, sparsity=0.5)


def test_macs_are_counted_as_by_hand():
    assert layer_macs(nn.Sequential(conv_bn(3, 16), head(16, 3)), torch.ones(1, 3, 8, 8))[1] == 64 * 16 * 27 + 48


@pytest.mark.parametrize("make", [Residual, Mobile, PreActivation, resnet20, shuffling])
def test_permutation_keeps_the_function_and_lets_masks_keep_more(x, make):
    model = settled(make())
    original = copy.deepcopy(model)
    assert paring.permute_channels(model, x)
    torch.testing.assert_close(model(x), original(x), rtol=1e-4, atol=1e-5)

    def kept(net):
        weights = [p.detach() for p in net.parameters() if p.dim() > 1]
        return sum((w * paring.nm_mask(w)).square().sum() / w.square().sum() for w in weights)

    assert kept(model) > kept(original)


def test_a_swin_transformer_is_permuted_safely():
    model = SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=3).eval()
    x = torch.randn(2, 3, 32, 32)
    expected = model(x)
    paring.permute_channels(model, x)
    torch.testing.assert_close(model(x), expected)
