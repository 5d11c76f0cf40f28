"""No method undoes the zeros of an earlier one."""

import itertools

import pytest
import torch
from networks import Residual, settled

import paring
from paring.layers.compressed import compressed_layers
from paring.layers.plain import plain_state

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")
X = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def take_steps(model, between=lambda model: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()
        between(model)


def srste(model):
    paring.prune_nm(model, straight_through=True)
    take_steps(model, lambda model: paring.prune_nm(model, straight_through=True))


def ptq(model):
    paring.quantize(model, weight_quantize_type="fixed", activation_quantize_type="fixed")
    paring.calibrate(model, [X])
    paring.round_weights(model, [X])


def permuted(model):
    paring.permute_channels(model, X, 1, 8)
    paring.prune_nm(model, 1, 8, exclude=["block.conv1"])


PRUNERS = {
    "magnitude": lambda model: paring.prune_magnitude(model, 0.9),
    "blocks": lambda model: paring.prune_magnitude(model, 0.3, block=(2, 4)),
    "2:4": paring.prune_nm,
    "2-D 3:4": lambda model: paring.prune_nm(model, 3, 4, mask_algo="mask_2d_best"),
    "obs 2:4": lambda model: paring.prune_obs(model, [X], iterations=3),
    "obs": lambda model: paring.prune_obs(model, [X], 0.3, iterations=3, exclude=["fc"], refit_dense=True),
}
LATER = {**PRUNERS, "srste": srste, "ptq": ptq, "permuted": permuted}


def zeros_of(model):
    return {name: layer.deployed().weight == 0 for name, layer in compressed_layers(model).items()}


def reloaded(model):
    plain = Residual().eval()
    plain.load_state_dict(plain_state(model))
    return plain


@pytest.mark.parametrize(("first", "second"), list(itertools.product(PRUNERS, LATER)))
def test_a_later_method_keeps_earlier_zeros_whether_masks_or_plain_weights_hold_them(tmp_path, first, second):
    pruned = settled(Residual())
    PRUNERS[first](pruned)
    before = zeros_of(pruned)
    for model in (reloaded(pruned), pruned):
        LATER[second](model)
        take_steps(model)
        after = zeros_of(model)
        assert all(after[name][zeros].all() for name, zeros in before.items())
        paring.save(model, tmp_path / "model.ckpt")
        assert paring.load(tmp_path / "model.ckpt", Residual())(X).equal(model(X))


def test_a_pattern_is_reported_only_where_the_weight_has_it():
    model = Residual()
    paring.prune_nm(model)
    model.fc.mask.fill_(True)
    model.fc.weight.data.fill_(1)
    assert [row["pattern"] for row in paring.describe_layers(model)] == [None, "2:4", "2:4", "2:4", None]


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (2, 8), (3, 4)])
def test_the_pattern_of_starting_weights_is_recognised(n, m):
    pruned = Residual()
    paring.prune_nm(pruned, n, m)
    model = reloaded(pruned)
    with pytest.warns(paring.ParingWarning, match=f"pruned already .{n}:{m}"):
        paring.quantize(model)
    paring.calibrate(model, [X])
    assert [row["pattern"] for row in paring.describe_layers(model)] == [None, *[f"{n}:{m}"] * 4]


def test_zeros_from_rounding_or_initialisation_are_free_to_learn_and_so_are_others_on_request():
    rounded, pruned = settled(Residual()), Residual()
    paring.quantize(rounded, weight_bits=4)
    paring.calibrate(rounded, [X])
    paring.prune_nm(pruned)
    rounded, pruned = reloaded(rounded), reloaded(pruned)
    rounded.fc.weight.data.zero_()
    torch.nn.init.dirac_(rounded.block.conv2.weight)
    paring.keep_zeros(pruned, False)
    for model in (rounded, pruned):
        assert paring.calculate_density(model.block.conv1.weight) < 0.95
        paring.quantize(model)
        assert all(layer.mask is None for layer in compressed_layers(model).values())


def test_a_cut_keeps_the_zeros_that_are_left_and_names_a_pattern_that_it_breaks(tmp_path):
    pruned = settled(Residual())
    paring.prune_nm(pruned)
    model = reloaded(pruned)
    with pytest.raises(paring.ParingError, match="before adding masks"):
        paring.prune_channels(pruned, X, sparsity=0.5)
    with pytest.warns(paring.ParingWarning, match="broke the N:M pattern"):
        paring.prune_channels(model, X, sparsity=0.5, refit_on=[X])
    take_steps(model)
    assert all(0.35 < row["sparsity"] < 0.65 and not row["pattern"] for row in paring.describe_layers(model)[1:3])
    paring.save(model, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", Residual())(X).equal(model(X))


def test_a_layers_own_tensors_stay_in_the_plain_state_whatever_their_names_start_with():
    class Tempered(torch.nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("smoothing_x", torch.rand(8))
            self.register_buffer("mask_x", torch.rand(8))

    model, plain, tokens = torch.nn.Sequential(Tempered()), torch.nn.Sequential(Tempered()), X[:, 0]
    paring.prune_nm(model, example_input=tokens)
    paring.quantize(model, example_input=tokens, smoothing=True)
    paring.calibrate(model, [tokens])
    assert model[0].smoothing is not None
    plain.load_state_dict(plain_state(model))
    assert plain[0].smoothing_x.equal(model[0].smoothing_x)


def test_the_mask_within_which_another_moves_is_not_in_the_plain_state():
    model = settled(Residual())
    paring.prune_magnitude(model, 0.3)
    paring.prune_nm(model, straight_through=True)
    torch.testing.assert_close(reloaded(model)(X), model.eval()(X))
