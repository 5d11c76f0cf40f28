"""Every method on every structure of `structures`. All of them take images of 3 x 8 x 8."""

import copy
import pickle
import warnings

import onnx
import pytest
import structures
import torch
from networks import conv_bn, settled
from running import nonzeros_of
from safetensors.torch import load_file
from structures import CUTTABLE, STRUCTURES
from torch import nn

import paring
from paring.graph.calls import copy_of
from paring.graph.channels.trials import masked
from paring.layers.adoption import make_compressible
from paring.layers.compressed import compressed_layers
from paring.layers.macs import layer_macs
from paring.layers.recipe import recipe_of
from paring.methods.channels.planner import ChannelPlanner
from paring.targets.agreement import export_error
from paring.targets.onnx.runtime import Session, runtime_operators
from paring.targets.patterns import broken_patterns

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")
NEW_LAYERS = ("unet", "grouped_unet", "volumes", "recurrent", "reparametrized")


@pytest.fixture
def x():
    return torch.randn(6, 3, 8, 8)


def build(name):
    return settled(STRUCTURES[name]())


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", CUTTABLE)
@pytest.mark.long
def test_every_hidden_width_halves_and_equals_the_masked_model_after_loading_and_export(tmp_path, x, name):
    model = build(name)
    dense, planner = copy.deepcopy(model), ChannelPlanner(model, x, round_to=4)
    planned = planner.macs_left(counts := planner.rounded(dict.fromkeys(planner.order, 0.5)))
    planner.cut(counts)
    assert layer_macs(model, x)[1] == pytest.approx(planned * layer_macs(dense, x)[1])
    with masked(dense, recipe_of(model)["channels"][0]):
        torch.testing.assert_close(model(x), dense(x), rtol=1e-4, atol=1e-5)
    whole = {e["reason"] for e in paring.skipped_layers(model) if e["method"] == "prune"}
    assert all("model's output" in reason or "heads" in name or "vit" in name for reason in whole), whole
    assert all(2 * counts[group.root] == group.width for group in planner.groups)

    paring.save(model, tmp_path / "small.ckpt")
    assert paring.load(tmp_path / "small.ckpt", build(name))(x).equal(model(x))
    assert pickle.loads(pickle.dumps(model))(x).equal(model(x))
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x[:5]), model(x[:5]).detach(), rtol=1e-3, atol=1e-4)


def test_a_unet_keeps_a_quarter_of_its_parameters(x):
    before = size(model := build("unet"))
    paring.prune_channels(model, x, sparsity=0.5)
    assert model.up.weight.shape == (16, 8, 3, 3) and 0.25 < size(model) / before < 0.28


def test_chunks_and_the_groups_of_a_norm_are_cut_evenly_however_uneven_their_scores(x):
    yolo, normed = build("yolo_split"), build("group_norm")
    for model, layer, name, run in [(yolo, yolo.first[0], "first.0", 16), (normed, normed[0], "0", 8)]:
        layer.weight.data[:run] *= 1e-3
        paring.prune_channels(model, x, sparsity=0.5)
        removed = torch.tensor(recipe_of(model)["channels"][0][name]["out"])
        assert (removed // run).bincount().tolist() == [run // 2] * (32 // run)
    assert yolo.half_width == 8 and (normed[1].num_groups, normed[1].num_channels) == (4, 16)


@pytest.mark.parametrize("name", ["reshaped_heads", "timm_vit", "torchvision_vit"])
def test_whole_heads_go_and_can_go_again(tmp_path, x, name):
    model = build(name)
    for heads in (2, 1):
        paring.prune_channels(model, x, sparsity=0.5, round_to=4)
        assert {m.num_heads for m in model.modules() if hasattr(m, "qkv") or hasattr(m, "out_proj")} == {heads}
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x])
    paring.save(model, tmp_path / "small.ckpt")
    assert paring.load(tmp_path / "small.ckpt", build(name))(x).equal(model(x))
    model.train()(x).square().sum().backward()
    assert all(layer.parameter.grad is not None for layer in compressed_layers(model).values())


@pytest.mark.parametrize("batch_first", [True, False])
def test_attention_with_fewer_heads_takes_torchs_masks_and_gives_its_weights(batch_first):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 4, batch_first=batch_first)

        def forward(self, x, weights=False):
            causal, padding = torch.ones(5, 5).triu(1).bool(), torch.arange(5).expand(5, 5) > 3
            return self.attention(x, x.cos(), x.sin(), padding, weights, causal, False)[weights]

    model, x = Decoder().eval(), torch.randn(5, 5, 16)
    dense = copy.deepcopy(model)
    paring.prune_channels(model, x, sparsity=0.5, round_to=4)
    cuts = recipe_of(model)["channels"][0]
    dense.attention.out_proj.weight.data[:, cuts["attention.out_proj"]["in"]] = 0
    kept = [head for head in range(4) if head not in cuts["attention"]["number num_heads"]]
    torch.testing.assert_close(model(x), dense(x))
    torch.testing.assert_close(model(x, weights=True), dense(x, weights=True)[:, kept])


def test_a_head_that_runs_only_in_training_is_cut_with_what_it_reads(x):
    class Aided(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.main, self.aid = structures.unit(3, 16), nn.Conv2d(16, 3, 1), nn.Conv2d(16, 3, 1)

        def forward(self, x):
            x = self.stem(x)
            return self.main(x) + self.aid(x) if self.training else self.main(x)

    paring.prune_channels(model := Aided(), x, sparsity=0.5)
    assert model.aid.in_channels == 8 and model.train()(x).shape == (6, 3, 8, 8)


def test_an_operator_that_mixes_channels_unseen_is_caught_by_the_trial(x):
    class Rolled(nn.Module):
        def forward(self, x):
            return x.roll(1, 1)

    model = nn.Sequential(conv_bn(3, 16), Rolled(), conv_bn(16, 16), nn.Conv2d(16, 3, 1))
    paring.prune_channels(model, x, sparsity=0.5)
    assert (model[0][0].out_channels, model[2][0].out_channels) == (16, 8)
    assert "trial cut" in next(e["reason"] for e in paring.skipped_layers(model) if e["name"] == "0.0")


@pytest.mark.parametrize("name", ["unet", "frozen", "group_norm", "upscaler", "volumes", "timm_vit"])
def test_permutation_keeps_the_function(x, name):
    dense = copy.deepcopy(model := build(name))
    assert paring.permute_channels(model, x)
    torch.testing.assert_close(model(x), dense(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*NEW_LAYERS, "frozen", "perceptron"])
@pytest.mark.long
def test_pruned_folded_and_quantized_layers_train_load_and_ship(tmp_path, x, name):
    model, path = build(name), tmp_path / "model.onnx"
    paring.prune_nm(model, example_input=x)
    paring.fold_bn(model, example_input=x)
    paring.quantize(model, weight_bits=7, example_input=x, placement="auto")
    paring.calibrate(model, [x])
    assert not [entry for entry in paring.skipped_layers(model) if entry["method"] in ("all", "fold")]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for _ in range(2):
        optimizer.zero_grad()
        model.train()(x).square().mean().backward()
        optimizer.step()
    assert all(layer.parameter.grad.any() for layer in compressed_layers(model.eval()).values())
    assert all(row["weight_bits"] == 7 for row in paring.describe_layers(model))
    assert all(row["pattern"] == "2:4" for row in paring.describe_layers(model) if row["shape"][1] >= 4)

    paring.save(model, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", build(name))(x).equal(model(x))
    paring.export_onnx(model, x, path)
    error, allowed = export_error(model, Session(path), [x[:5]])
    assert error <= allowed and not broken_patterns(model, nonzeros_of(path))
    assert not [
        t.name for t in onnx.load(path).graph.initializer if t.data_type == 1 and sum(d > 2 for d in t.dims) > 1
    ]
    assert "BatchNormalization" not in runtime_operators(path)


@pytest.mark.parametrize("name", NEW_LAYERS)
def test_the_plain_weights_give_the_compressed_model(tmp_path, x, name):
    model, plain = build(name), build(name)
    paring.prune_magnitude(model, 0.6, scope="uniform")
    paring.quantize(model, weight_bits=4, activation_bits=None)
    paring.calibrate(model, [x])
    assert paring.compressed_share(model)["zeros"] > 0.59
    paring.export_safetensors(model, tmp_path / "plain.safetensors")
    plain.load_state_dict(load_file(tmp_path / "plain.safetensors"))
    torch.testing.assert_close(plain(x), model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", NEW_LAYERS)
def test_a_scan_gives_what_pruning_each_layer_gives(x, name):
    model = build(name)
    labels = model(x).argmax(1)
    table = paring.Scanner(model, [(x, labels)]).scan(paring.probes_for("unstructured", [0.7]), whole_model=False)
    assert len(table["layers"]) >= 3
    for layer, (point,) in table["layers"].items():
        paring.prune_magnitude(pruned := copy_of(model), {layer: 0.7})
        assert point["loss"] == pytest.approx(nn.functional.cross_entropy(pruned(x), labels).item(), rel=1e-4)


@pytest.mark.parametrize("name", ["unet", "grouped_unet", "volumes"])
def test_second_order_pruning_and_rounding_beat_the_plain_ones(name):
    dense, (unseen, *batches) = build(name), torch.randn(5, 32, 3, 8, 8)
    others = [other for other in make_compressible(dense) if other != ("4" if name == "volumes" else "up")]
    errors = []
    for careful in (True, False):
        pruned, rounded = copy.deepcopy(dense), copy.deepcopy(dense)
        paring.prune_obs(pruned, batches, exclude=others) if careful else paring.prune_nm(pruned, exclude=others)
        paring.quantize(rounded, weight_bits=3, activation_bits=None, weight_quantize_type="fixed", exclude=others)
        paring.calibrate(rounded, batches)
        paring.round_in_turn(rounded, batches, rounding=careful, bias_correction=False)
        errors.append(torch.stack([(model(unseen) - dense(unseen)).norm() for model in (pruned, rounded)]))
    assert (errors[0] < 0.85 * errors[1]).all()


@pytest.mark.parametrize(
    "scheme", [{"runtime": "tensorrt"}, {"runtime": "openvino"}, {"activation_bits": None, "group_size": 8}]
)
@pytest.mark.long
def test_a_transposed_conv_is_stored_in_its_own_layout_for_every_target(tmp_path, x, scheme):
    model = build("unet")
    paring.prune_nm(model)
    paring.quantize(model, example_input=x, placement="auto", **scheme)
    paring.calibrate(model, [x])
    with warnings.catch_warnings(record=True, action="always") as caught:
        paring.export_onnx(model, x, tmp_path / "model.onnx")
    shapes = {tensor.name: tensor.dims for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert shapes["up.weight"] == [32, 16, 3, 3] and not broken_patterns(model, nonzeros_of(tmp_path / "model.onnx"))
    assert not [warning for warning in caught if "DISAGREES" in str(warning.message)]


def test_a_frozen_norm_stays_frozen_when_folded(x):
    dense = copy.deepcopy(model := build("frozen"))
    paring.fold_bn(model)
    paring.unfreeze_bn(model)
    assert recipe_of(model)["fold"]["pairs"]["0"] == "1"
    torch.testing.assert_close(model.train()(x), dense.train()(x), rtol=1e-4, atol=1e-5)
    assert model[1].running_mean.equal(dense[1].running_mean)


@pytest.mark.parametrize("shown", [True, False])
def test_a_norm_over_another_axis_than_a_linear_layers_outputs_is_not_folded_into_it(tmp_path, shown):
    model, x = settled(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU())), torch.randn(4, 8, 5)
    dense = copy.deepcopy(model)
    paring.fold_bn(model, example_input=x if shown else None)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x), dense(x).detach())
    torch.testing.assert_close(model.train()(x), dense.train()(x))
    assert not shown or not recipe_of(model)["fold"]["pairs"]


def test_a_recurrent_module_is_named_as_a_whole_or_by_its_type():
    paring.prune_magnitude(model := build("recurrent"), 0.5, exclude=["lstm"], layer_types=["LSTM", "GRU"])
    assert {row["name"] for row in paring.describe_layers(model) if row["masked"]} == {"gru.ih_l0", "gru.hh_l0"}
    assert 0.3 < (model.gru.weight_hh_l0 == 0).float().mean() < 0.7


@pytest.mark.parametrize("name", ["unet", "reparametrized", "recurrent"])
def test_pruned_weights_that_still_train_are_pulled_towards_zero(x, name):
    model = build(name)
    paring.prune_nm(model, straight_through=True)
    layers = [layer for layer in compressed_layers(model).values() if layer.mask is not None]
    before = [layer.raw_weight[~layer.mask].norm() for layer in layers]
    (0 * model(x).sum()).backward()
    paring.decay_pruned_weights(model, 0.1)
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert all(layer.raw_weight[~layer.mask].norm() < 0.99 * norm for layer, norm in zip(layers, before, strict=True))


@pytest.mark.parametrize("scheme", [{}, {"weight_bits": 4, "activation_bits": None, "group_size": 16}])
def test_a_tied_embedding_is_quantized_once_and_stays_tied(tmp_path, scheme):
    model, tokens, path = structures.Tied().eval(), torch.randint(200, (4, 7)), tmp_path / "model.onnx"
    paring.quantize(model, example_input=tokens, **scheme)
    paring.calibrate(model, [tokens])
    rows = model.embed(torch.arange(200))
    assert model.out.weight is model.embed.weight and rows.equal(model.out.deployed().weight)
    assert not rows.equal(model.embed.weight) and paring.compressed_share(model)["quantized"] == 1
    paring.save(model, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", structures.Tied())(tokens).equal(model(tokens))
    paring.export_onnx(model, tokens, path)
    tables = [tensor for tensor in onnx.load(path).graph.initializer if sorted(tensor.dims) == [32, 200]]
    assert len(tables) == 1 and tables[0].data_type != onnx.TensorProto.FLOAT
    error, allowed = export_error(model, Session(path), [tokens[:3]])
    assert error <= allowed and (scheme or runtime_operators(path)["QGemm"] == 2)


def test_a_tied_pair_stays_float_if_either_is_excluded_and_is_pruned_only_on_request():
    for name in ("embed", "out"):
        paring.quantize(model := structures.Tied(), exclude=[name])
        assert model.embed.weight_quantizer is None and model.out.weight_quantizer is None
    for kinds, pruned in [(None, False), (["Linear", "Embedding"], True)]:
        paring.prune_nm(model := structures.Tied(), layer_types=kinds)
        assert paring.check_sparsity(model.embed(torch.arange(200))) == pruned
