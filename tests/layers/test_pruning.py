import copy

import pytest
import torch
from networks import Attending, Mobile, Residual, Shared, Untraceable, settled
from running import fullest_group
from torch import nn

import paring
from paring.layers.accounts import zero_share
from paring.layers.compressed import compressed_layers, masked_layers
from paring.layers.plain import plain_state


@pytest.fixture
def x():
    return torch.randn(8, 3, 8, 8)


def sparsities(model):
    return {row["name"]: row["sparsity"] for row in paring.describe_layers(model)}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("algo", ["mask_1d", "mask_2d_greedy", "mask_2d_best"])
def test_prune_save_wipe_load_and_train(tmp_path, x, algo, compiled):
    model = Residual()
    runner = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def take_steps(forward):
        for _ in range(3):
            optimizer.zero_grad()
            forward(x).square().sum().backward()
            optimizer.step()

    take_steps(model)  # momentum, which pulls at the pruned weights afterwards
    paring.prune_nm(runner, mask_algo=algo, example_input=x)
    paring.save(runner, tmp_path / "pruned.ckpt")
    pruned = copy.deepcopy(plain_state(model))
    for layer in masked_layers(model).values():
        layer.weight.data.fill_(1)
        layer.mask.fill_(True)
    paring.load(tmp_path / "pruned.ckpt", runner).train()
    take_steps(runner)
    for name, layer in compressed_layers(model).items():
        weight = layer.deployed().weight.detach()
        assert (weight != 0).equal(pruned[f"{name}.weight"] != 0) and not weight.equal(pruned[f"{name}.weight"])
        assert weight.all() if name == "stem.0" else fullest_group(weight) == 2


def test_ranking_is_by_absolute_value_and_spares_biases():
    model = nn.Sequential(nn.Linear(4, 1))
    model[0].weight.data, model[0].bias.data = torch.tensor([[-3.0, 0.1, -0.2, 2.0]]), torch.tensor([0.001])
    paring.prune_magnitude(model, 0.5)
    assert model[0].weight.tolist() == [[-3, 0, 0, 2]] and model[0].bias != 0


def test_global_uniform_and_mapped_ratios(x):
    models = [Residual() for _ in range(3)]
    paring.prune_magnitude(models[0], 0.75)
    paring.prune_magnitude(models[1], 0.75, scope="uniform", exclude=["@first", "@last"], example_input=x)
    paring.prune_magnitude(models[2], {"*": 0.25, "block.conv*": 0.5, "block.conv2": 0.75})
    rows = paring.describe_layers(models[0])
    assert sum(round(r["sparsity"] * r["weights"]) for r in rows) == round(0.75 * sum(r["weights"] for r in rows))
    assert len({row["sparsity"] for row in rows}) > 1
    assert list(sparsities(models[1]).values()) == [0, 0.75, 0.75, 0.75, 0]
    assert list(sparsities(models[2]).values()) == [0.25, 0.5, 0.75, 0.25, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["conv1"]}, "matches no layer"),
        ({"exclude": ["*"]}, "no layer is left"),
        ({"m": 64}, "fewer than m=64"),
    ],
)
def test_pruning_nothing_is_an_error(options, message):
    with pytest.raises(paring.ParingError, match=message):
        paring.prune_nm(Residual(), **options)


def test_a_shared_weight_has_one_mask_and_counts_once(x):
    model = Shared()
    paring.prune_nm(model, example_input=x)
    assert "second.0" not in sparsities(model)
    model.first[0].weight.data.fill_(1)
    assert fullest_group(model.second[0].deployed().weight.detach()) == 2


@pytest.mark.parametrize("with_example", [True, False])
def test_weights_that_a_parent_reads_are_really_pruned(x, with_example):
    model = Attending().eval()
    plain = copy.deepcopy(model)
    paring.prune_nm(model, example_input=x if with_example else None)
    for layer in masked_layers(model).values():
        layer.raw_weight.data.masked_fill_(~layer.mask, 5)  # a parent that bypassed the mask would show
    plain.load_state_dict(plain_state(model))
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x))
    assert {sparsities(model)[name] for name in ("encoder.self_attn", "encoder.self_attn.out_proj", "read")} == {0.5}
    assert ("unused" in [entry["name"] for entry in paring.skipped_layers(model)]) == with_example


def test_a_weight_tied_to_an_embedding_is_listed_not_pruned():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    paring.prune_nm(model)
    assert model[0].weight.all() and [entry["name"] for entry in paring.skipped_layers(model)] == ["0", "2"]


@pytest.mark.parametrize("make", [Residual, Mobile, Shared, Untraceable, Attending])
@pytest.mark.parametrize("sparsity", [None, 0.7])
def test_second_order_pruning_is_nearer_the_dense_model_than_magnitude(make, sparsity):
    dense, (unseen, *batches) = settled(make()), torch.randn(5, 64, 3, 8, 8) + torch.randn(5, 64, 3, 1, 1)
    ours, theirs = copy.deepcopy(dense), copy.deepcopy(dense)
    paring.prune_obs(ours, batches, sparsity, iterations=30)
    if sparsity is None:
        paring.prune_nm(theirs, example_input=unseen)
        assert all(fullest_group(layer.raw_weight.detach()) == 2 for layer in masked_layers(ours).values())
    else:
        paring.prune_magnitude(theirs, sparsity, example_input=unseen)
        masks = torch.cat([layer.mask.flatten() for layer in masked_layers(ours).values()])
        assert float((~masks).float().mean()) == pytest.approx(sparsity, abs=1e-3)
    errors = [(model(unseen) - dense(unseen)).norm() for model in (ours, theirs)]
    assert errors[0] < 0.8 * errors[1]


def test_second_order_pruning_gives_the_same_weights_with_no_memory_to_cache_in():
    models, batches = [settled(Residual())] * 2, list(torch.randn(2, 16, 3, 8, 8))
    models[1] = copy.deepcopy(models[0])
    for model, memory in zip(models, (0, 100), strict=True):
        paring.prune_obs(model, batches, iterations=5, memory_mb=memory)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_pruning_again_never_undoes_a_pattern():
    model = Residual()
    paring.prune_nm(model)
    paring.prune_magnitude(model, 0.3)
    assert paring.check_sparsity(model.block.conv1.mask) and paring.describe_layers(model)[1]["pattern"] == "2:4"


def test_blocks_reach_the_sparsity_in_weights_though_some_are_partial():
    model = Mobile()
    paring.prune_magnitude(model, 0.5, block=(1, 4))
    assert zero_share(paring.describe_layers(model)) == pytest.approx(0.5, abs=1e-3)


def test_a_subclass_keeps_its_own_methods():
    class Measured(nn.Linear):
        def zeros(self):
            return int((self.weight == 0).sum())

    model = nn.Sequential(Measured(8, 2))
    paring.prune_nm(model)
    assert model[0].zeros() == 8


def test_a_refit_sees_the_inputs_that_a_hook_gives_the_model():
    plain = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    hooked, batches = copy.deepcopy(plain), [torch.randn(64, 8) for _ in range(4)]
    hooked.register_forward_pre_hook(lambda _, args: args[0].abs() + 1)
    paring.prune_obs(plain, [batch.abs() + 1 for batch in batches])
    paring.prune_obs(hooked, batches)
    torch.testing.assert_close(hooked.state_dict(), plain.state_dict())
