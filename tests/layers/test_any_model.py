"""Models as people write them: other ways to call them, other precisions, other layers."""

import copy
import pickle
import random
import warnings

import networks
import numpy as np
import pinned
import pytest
import torch
import torchvision
from networks import Residual, conv_bn, head, settled
from torch import nn
from torch.utils.checkpoint import checkpoint

import paring
from paring.calibration import patches
from paring.calibration import ranges as calibration
from paring.graph import spool
from paring.graph.layouts import faster_layout
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.models.cifar_resnet import resnet20
from paring.system.progress import OccasionalLines
from paring.targets.onnx.runtime import Session, runtime_operators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIXED = {"weight_quantize_type": "fixed", "activation_quantize_type": "fixed"}


@pytest.fixture
def x():
    return torch.randn(16, 3, 8, 8)


def distance(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


class Masking(nn.Module):
    def __init__(self, fill, twice=False):
        super().__init__()
        self.conv, self.fill, self.twice = nn.Conv1d(4, 4, 3, padding=1), fill, twice
        self.mix = nn.Conv1d(4, 4, 1, bias=False)

    def forward(self, x, padding):
        scores = self.conv(x) + torch.where(padding > 0, self.fill, 0.0)
        return self.mix((scores + padding.flip(-1) * self.fill if self.twice else scores).softmax(-1))


@pytest.mark.parametrize(("fill", "twice"), [(-1e4, False), (-1e4, True), (-40.0, False), (-torch.inf, False)])
@pytest.mark.parametrize("options", [{}, FIXED], ids=["qat", "ptq"])
@pytest.mark.long
def test_an_add_whose_sides_cannot_share_a_grid_stays_float(tmp_path, fill, twice, options):
    model, inputs = (
        Masking(fill, twice).eval(),
        (torch.randn(8, 4, 12), (torch.arange(12) > 8).float().expand(8, 1, 12)),
    )
    expected = model(*inputs)
    paring.quantize(model, example_input=inputs, **options)
    paring.calibrate(model, [inputs])
    assert distance(model(*inputs), expected) < 0.015
    assert "survive" in paring.skipped_layers(model)[0]["reason"]
    paring.save(model, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", Masking(fill, twice))(*inputs).equal(model(*inputs))
    if fill == -1e4:
        paring.export_onnx(model, inputs, tmp_path / "model.onnx")
        assert distance(Session(tmp_path / "model.onnx")(*inputs), expected) < 0.015


def test_a_residual_branch_that_starts_at_zero_is_still_added_on_integers(tmp_path, x):
    model = settled(Residual())
    nn.init.zeros_(model.block.bn2.weight), nn.init.zeros_(model.block.bn2.bias)
    paring.fold_bn(model)
    paring.quantize(model)
    paring.calibrate(model, [x])
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    assert runtime_operators(tmp_path / "model.onnx")["QLinearAdd"] == 1


class Recomputing(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.body, self.head, self.reentrant = conv_bn(3, 8), conv_bn(8, 8), head(8, 3), reentrant

    def block(self, x):
        return (x + self.body(x)).relu()

    def forward(self, x):
        x = self.stem(x).relu()
        for _ in range(2):
            x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("fold", ["fast", "exact"])
@pytest.mark.parametrize(("placement", "reentrant"), [("tensors", False), ("inputs", False), ("inputs", True)])
def test_activation_checkpoints_save_memory_and_change_nothing_else(x, fold, placement, reentrant):
    plain, saved = Recomputing(), []
    recomputing = copy.deepcopy(plain)
    recomputing.reentrant = reentrant
    for model in (plain, recomputing):
        paring.fold_bn(model, fold, example_input=x)
        paring.quantize(model, placement=placement, weight_quantize_type="moving_average_abs_max", example_input=x)
        paring.calibrate(model, [x])
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):  # noqa: B023
            loss = model(5 * x).square().sum()
        loss.backward()
        saved.append(sum(sizes))
    assert saved[1] < 0.6 * saved[0] and ("forward" in vars(recomputing)) == (placement == "tensors")
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (recomputing, plain)))


@pytest.mark.parametrize("shape", [(4, 5), (4, 7, 5), (4, 5, 3, 2)])
def test_distillation_takes_the_softmax_over_the_classes_at_every_position(shape):
    student, teacher, axis = torch.randn(shape), torch.randn(shape), shape.index(5)
    soft = (teacher / 2).softmax(axis)
    expected = 4 * (soft * (soft.log() - (student / 2).log_softmax(axis))).sum(axis).mean()
    torch.testing.assert_close(paring.distillation_loss(student, teacher, 2), expected)
    moved = (logits.movedim(axis, 0) for logits in (student, teacher))
    torch.testing.assert_close(paring.distillation_loss(*moved, 2, class_axis=0), expected)


@pytest.mark.parametrize("kind", ["pixels", "tokens"])
def test_a_scan_scores_every_labelled_position(kind):
    model, inputs, axis = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1)), torch.randn(9, 3, 50, 50), 1
    if kind == "tokens":
        model, inputs, axis = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 4)), torch.randn(9, 6, 3), 2
    labels = model(inputs).argmax(axis)
    labels[:3], labels[3:5] = (labels[:3] + 1) % 4, 255 if kind == "pixels" else -100
    scanner = paring.Scanner(model, list(zip(inputs.split(4), labels.split(4), strict=True)))
    assert scanner.baseline["accuracy"] == pytest.approx(4 / 7, abs=1e-3)
    assert scanner.scan(paring.probes_for("unstructured", [0.9]))["whole_model"][0]["divergence"] > 0


@pytest.mark.parametrize("labels", [torch.rand(16), torch.eye(3).long()[:1].expand(16, 3), torch.full((16,), 3)])
def test_a_scan_refuses_labels_that_are_not_classes(x, labels):
    with pytest.raises(paring.ParingError, match="label"):
        paring.Scanner(Residual(), [(x, labels)])


def test_no_function_moves_the_callers_generators(tmp_path, x):
    def state():
        return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()

    model, fresh = settled(Residual()), Residual()
    before = state()
    paring.Scanner(model, [(x, torch.zeros(16).long())])
    paring.prune_channels(model, x, sparsity=0.5)
    paring.permute_channels(model, x)
    paring.prune_obs(model, [x], iterations=2)
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x], method="mse")
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    paring.save(model, tmp_path / "model.ckpt")
    paring.load(tmp_path / "model.ckpt", fresh)
    assert state() == before


class Transposed(nn.Module):
    """As GPT-2's Conv1D."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.own, self.fc = nn.Parameter(torch.ones(1, 8)), Transposed(8, 16), nn.Linear(16, 4)
        self.pairs = nn.Bilinear(2, 1, 4)

    def forward(self, x):
        return self.fc(self.own(x + self.position))


@pytest.mark.parametrize(
    "method", [lambda m, **o: paring.prune_magnitude(m, 0.75, **o), paring.prune_nm, paring.quantize]
)
def test_every_weight_is_accounted_for_and_a_small_reach_is_a_warning(method):
    with pytest.warns(paring.ParingWarning, match=r"only 64 of 208 weights \(30.8%\).*Transposed .* \(128\)"):
        method(model := Mixed())
    assert {entry["name"] for entry in paring.skipped_layers(model)} == {"position", "own", "pairs"}
    share = paring.compressed_share(model)
    assert (share["weights"], share["compressed"]) == (208, 64 / 208)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        method(Mixed(), exclude=["own"])


def test_results_far_from_the_request_are_warnings(x):
    model = Residual()
    with pytest.warns(paring.ParingWarning, match="nothing was pruned"):
        paring.prune_magnitude(model, threshold=1e-12)
    paring.prune_magnitude(model, 0.9)
    with pytest.warns(paring.ParingWarning, match="90.0% instead of 50.0%"):
        paring.prune_magnitude(model, 0.5)
    with pytest.warns(paring.ParingWarning, match="channels go instead of 50%"):
        paring.prune_channels(resnet20(), x, sparsity=0.5)


def test_a_frozen_norm_with_other_arithmetic_is_listed():
    class Doubling(torchvision.ops.FrozenBatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Conv2d(3, 4, 1), Doubling(4))
    with pytest.warns(paring.ParingWarning, match="none of the 1 norms"):
        paring.fold_bn(model)
    assert paring.skipped_layers(model) == [{"name": "1", "method": "fold", "reason": "this kind of norm cannot fold"}]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.long
def test_a_model_in_another_precision_goes_through_every_method(tmp_path, x, dtype):
    model, given = settled(Residual()).to(dtype), x.to(dtype)
    assert 0 <= paring.Scanner(model, [(given, torch.zeros(16).long())]).baseline["accuracy"] <= 1
    paring.prune_channels(model, given, sparsity=0.25, refit_on=[given])
    paring.permute_channels(model, given)
    paring.prune_obs(model, [given], iterations=3)
    expected = model(given)
    paring.fold_bn(model, "exact", example_input=given)
    paring.quantize(model, example_input=given, **FIXED)
    paring.calibrate(model, [given], method="mse")
    paring.round_weights(model, [given])
    assert model(given).dtype == dtype and distance(model(given).float(), expected.float()) < 0.03
    paring.export_onnx(model, given, tmp_path / "model.onnx")
    assert distance(Session(tmp_path / "model.onnx")(x), expected.float()) < 0.03
    model.train()(given).float().sum().backward()
    assert model.stem[0].weight.grad.isfinite().all() and model.stem[0].weight.dtype == dtype


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
@pytest.mark.long
def test_a_reparametrized_layer_is_pruned_by_magnitude_and_exported(tmp_path, x, wrap):
    model = settled(Residual())
    wrap(model.block.conv1)
    model.train()(x)
    paring.permute_channels(model.eval(), x)
    paring.prune_obs(model, [x], iterations=2)
    assert paring.check_sparsity(model.block.conv1.weight)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    assert distance(Session(tmp_path / "model.onnx")(x), model(x)) < 1e-4


def test_a_compressed_subclass_pickles():
    model = nn.Sequential(pinned.Tagged(8, 4))
    paring.prune_nm(model)
    twin = pickle.loads(pickle.dumps(model))
    assert isinstance(twin[0], pinned.Tagged) and twin[0].mask.equal(model[0].mask)
    assert twin(torch.ones(8)).equal(model(torch.ones(8)))


def test_a_model_that_insists_on_state_versions_is_saved_loaded_and_synced(tmp_path):
    model, other = (torchvision.models.MNASNet(0.1, num_classes=3) for _ in range(2))
    paring.sync_weights_to(model, other)
    paring.set_weights(other, paring.get_weights(model))
    paring.save(model, tmp_path / "model.ckpt")
    torch.testing.assert_close(paring.load(tmp_path / "model.ckpt", other).state_dict(), model.state_dict())


def test_a_channel_shuffle_is_permuted_safely_with_progress(capsys, monkeypatch):
    monkeypatch.setattr(OccasionalLines, "seconds", 0)
    model, x = settled(torchvision.models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 32, 16], 3)), torch.randn(2, 3, 32, 32)
    expected = model(x)
    assert paring.permute_channels(model, x) and distance(model(x), expected) < 1e-5
    paring.prune_channels(model, x, sparsity=0.5, round_to=4)
    assert "Trying cuts: 1/" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 3])
def test_only_a_model_that_views_no_map_is_moved_to_channels_last(channels):
    example = torch.zeros(2, channels, 28, 28)
    assert faster_layout(networks.LeNet(10, channels), example) == torch.contiguous_format
    assert faster_layout(Residual(10, channels), example) == torch.channels_last


@pytest.mark.parametrize("inputs", [3, 4, 12])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_narrow_strided_pointwise_conv_gets_its_true_gradient(inputs, compressed):
    """In the channels-last layout, oneDNN overruns a buffer on it."""
    model, x = nn.Sequential(nn.Conv2d(3, inputs, 3), nn.Conv2d(inputs, 8, 1, 2)), torch.randn(16, 3, 34, 34)
    if compressed:
        paring.prune_magnitude(model, 0.0)
    (exact := copy.deepcopy(model).double())(x.double()).square().mean().backward()
    layout = faster_layout(model, x)
    assert layout == (torch.channels_last if compressed else torch.contiguous_format)
    (output := model(x.to(memory_format=layout))).square().mean().backward()
    assert output.is_contiguous()
    for found, expected in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad.float(), rtol=1e-3, atol=1e-5)


def test_models_are_compared_without_tf32_and_the_setting_is_given_back(x):
    model, seen = settled(Residual()), []
    paring.prune_nm(model)
    model.fc.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    paring.fold_bn(model, example_input=x)
    assert seen == ["ieee"] * 2 and torch.backends.cudnn.allow_tf32


def test_a_wide_layer_is_fitted_and_rounded_in_parts_and_still_gains(monkeypatch):
    monkeypatch.setattr(patches, "_WIDEST", 64)
    monkeypatch.setattr(patches, "_PART", 32)
    widths, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: widths.append(matrix.shape[-1]) or eigh(matrix))
    dense, (unseen, *batches) = nn.Sequential(nn.Linear(100, 8)), torch.randn(4, 256, 6) @ torch.randn(6, 100) + 1
    fitted, plain = copy.deepcopy(dense), copy.deepcopy(dense)
    paring.prune_obs(fitted, batches)
    paring.prune_nm(plain)
    assert widths == [32] and distance(fitted(unseen), dense(unseen)) < 0.2 * distance(plain(unseen), dense(unseen))
    paring.quantize(rounded := copy.deepcopy(dense), weight_bits=3, **FIXED)
    paring.calibrate(rounded, batches)
    nearest = distance(rounded(unseen), dense(unseen))
    paring.round_weights(rounded, batches)
    assert distance(rounded(unseen), dense(unseen)) < 0.6 * nearest and paring.check_sparsity(fitted[0].weight)


def test_samples_past_the_budget_wait_on_disk_and_come_back_as_they_were(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 1000)
    images = torch.randn(5, 2, 3, 4, 4).bfloat16()
    items = [
        {"x": part.contiguous(memory_format=torch.channels_last), "y": (torch.tensor(3), None)} for part in images
    ] * 3
    kept = spool.Spool(iter(items))
    torch.testing.assert_close([item["x"] for item in kept[8:]], [item["x"] for item in items[8:]], check_stride=True)
    assert kept[-1]["y"] == (3, None) and sum(isinstance(item, dict) for item in kept.items) == 5


def test_the_values_that_calibration_keeps_are_bounded_and_from_all_batches(monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_SAMPLES", 1000)
    record = calibration._ActivationRecorder("mse")
    for value in range(100):
        record(ActivationQuantizer(8, "fixed"), None, torch.full((200,), float(value)))
    values = torch.cat(record.samples)[:, 0]
    assert len(values) <= 1000 and float(values.mean()) == pytest.approx(49.5, abs=5)
