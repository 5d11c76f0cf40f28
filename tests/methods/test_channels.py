"""`shrink=channels` and `prune=channel`."""

import copy
import io
import math

import pytest
import torch
from effects import CONV
from fitting import fit
from networks import Residual, head, settled
from running import onnx_weights, read_json, until_export
from structures import CUTTABLE, unit
from torch import nn

import paring
from paring.algorithms.elimination import Elimination
from paring.layers.recipe import recipe_of
from paring.methods.channels.allocation import allocate
from paring.methods.channels.latency import TimedCut
from paring.methods.channels.planner import ChannelPlanner
from paring.targets.onnx.kernel_times import OnnxClock

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def narrower(run):
    return sum(run.start(name).numel() for name in ("block.conv1.weight", f"{CONV}.weight")) < 0.7 * 32 * 48 * 9


EFFECTS = {"prune=channel": narrower, "shrink=channels": narrower}


def test_a_cut_comes_before_the_pattern_whatever_the_order_of_the_callbacks():
    conv = fit(paring.ASP(), paring.ChannelPruning(sparsity=0.5), max_epochs=1)[0].net.block.conv2
    assert conv.weight.shape[:2] == (16, 16) and paring.check_sparsity(conv.deployed().weight)


def test_elimination_is_least_squares_on_the_inputs_that_stay():
    x, weight = torch.randn(200, 12).double() @ torch.randn(12, 12).double(), torch.randn(5, 12).double()
    stakes, columns = torch.randn(5, 5).double(), torch.arange(12).reshape(4, 3)
    problem = Elimination(weight, stakes.T @ stakes @ weight, x.T @ x, columns, damping=0)

    def best(kept):
        fitted = torch.linalg.lstsq(x[:, kept], x @ weight.T).solution
        return fitted.T, float(((x[:, kept] @ fitted - x @ weight.T) @ stakes.T).square().sum())

    first = problem.remove(torch.tensor([1]))
    assert first == pytest.approx(best([0, 1, 2, *range(6, 12)])[1])
    assert float(problem.costs()[3]) + first == pytest.approx(best([0, 1, 2, 6, 7, 8])[1]) and problem.costs()[1] == 0
    problem.remove(torch.tensor([3]))
    torch.testing.assert_close(problem.refitted()[:, [0, 1, 2, 6, 7, 8]], best([0, 1, 2, 6, 7, 8])[0])


def test_one_of_each_pair_of_equal_channels_goes_however_large_they_are():
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)), torch.randn(64, 3, 8, 8)
    for tensor in model[0].parameters():
        tensor.data[:4] *= 3
        tensor.data[4:8] = tensor.data[:4]
    expected = model(x)
    paring.prune_channels(model, x, sparsity=0.25, round_to=4, score="obs", refit_on=[x])
    assert sorted(c % 4 for c in recipe_of(model)["channels"][0]["0"]["out"] if c < 8) == [0, 1, 2, 3]
    assert (model(x) - expected).norm() < 0.02 * expected.norm()


def test_the_cut_goes_where_the_output_feels_it_least():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = (nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in "ab")

        def forward(self, x):
            return self.loud(x) + 0.01 * self.quiet(x)

    model, x = Branches(), torch.randn(256, 32)
    model.quiet[2].weight.data *= 10
    paring.prune_channels(model, x, macs=0.65, score="obs", refit_on=[x])
    assert (model.loud[0].out_features, model.quiet[0].out_features) == (32, 8)


@pytest.mark.parametrize("name", ["grouped_unet", "yolo", "group_norm", "upscaler", "split_heads", "torchvision_vit"])
def test_second_order_selection_loses_less_than_l1_with_the_same_refit(name):
    dense, (unseen, *batches) = settled(CUTTABLE[name]()), torch.randn(5, 64, 3, 8, 8) + torch.randn(5, 64, 3, 1, 1)
    errors = []
    for score, refit_on in [("obs", batches), ("l1", batches), ("l1", ())]:
        paring.prune_channels(
            model := copy.deepcopy(dense), unseen[:2], macs=0.6, round_to=4, score=score, refit_on=refit_on
        )
        errors.append(float((model(unseen) - dense(unseen)).norm()))
    assert errors == sorted(errors)


def test_a_wide_reader_is_ranked_in_parts():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 400, 3))
    model[3].weight.data[:, 400 * 5 : 400 * 13] *= 1e-3
    paring.prune_channels(model, x := torch.randn(32, 3, 20, 20), sparsity=0.5, score="obs", inputs=[x])
    assert sorted(recipe_of(model)["channels"][0]["0"]["out"]) == list(range(5, 13))


def test_a_step_reaches_over_the_flat_part_of_a_staircase_and_an_overshoot_is_given_back():
    def left(counts):
        return 1 - 0.3 * (counts["steps"] >= 2) - 0.05 * counts["ramp"]

    options, damage = {"steps": [0, 1, 2], "ramp": [0, 1, 2, 3]}, lambda root, n: n if root == "steps" else n**2 / 5
    assert allocate(options, damage, left, 0.7, reach=1) is None
    assert allocate(options, damage, left, 0.7, reach=4) == {"steps": 2, "ramp": 0}


@pytest.fixture
def staircase(monkeypatch, tmp_path):
    """A machine whose kernels work on 16 channels at a time, and whose files spend a fifth of their time elsewhere."""
    timed = []

    def cost(inputs, outputs, rest):
        return math.ceil(inputs / 16) * math.ceil(outputs / 16) * rest

    def kernels(clock, kernels):
        timed.extend(kernels)
        assert min(kernel_times(clock, kernels[:1])) > 0
        return [cost(k.inputs, k.outputs, math.prod(k.window)) for k in kernels]

    def files(clock, paths, *_):
        timed.extend(paths)
        totals = [sum(cost(*w.shape[:2], w[0, 0].size) for w in onnx_weights(io.BytesIO(file))) for file in paths]
        return [total + totals[0] / 4 for total in totals]

    kernel_times = OnnxClock.kernel_times
    monkeypatch.setattr(OnnxClock, "kernel_times", kernels)
    monkeypatch.setattr(OnnxClock, "file_times", files)
    monkeypatch.setenv("PARING_CACHE", str(tmp_path))
    return timed


def wide(num_classes=3):
    return nn.Sequential(*(unit(a, b) for a, b in [(3, 64), (64, 128), (128, 64)]), head(64, num_classes))


@pytest.mark.long
def test_a_latency_target_is_met_on_the_file_in_whole_steps_and_its_timings_are_kept(staircase):
    x, widths = torch.randn(2, 3, 8, 8), []
    for _ in range(2):
        staircase.clear()
        torch.manual_seed(0)
        paring.prune_channels(model := wide(), x, latency=0.5)
        widths.append([block[0].out_channels for block in model[:3]])
    a, b, c = (width / 16 for width in widths[0])
    assert a % 1 == b % 1 == c % 1 == 0 and widths[0] == widths[1] and not staircase
    assert (9 * (a + a * b + b * c) + c + 616 / 4) / (1.25 * 616) == pytest.approx(0.5, abs=0.05)
    with pytest.raises(paring.ParingError, match=r"latency=0.1 is out of reach: .* 0\.2\d of the time"):
        paring.prune_channels(wide(), x, latency=0.1)


@pytest.mark.long
def test_a_run_times_its_final_number_format_and_reports_the_share(tmp_path, tiny, staircase):
    words = "shrink=channels shrink.latency=0.6 quant=ptq trainer.max_epochs=0"
    until_export(*tiny, *words.split(), f"hydra.run.dir={tmp_path / 'run'}")
    assert {kernel.weight_type for kernel in staircase if not isinstance(kernel, bytes)} == {"int8"}
    assert 0.45 < read_json(tmp_path / "run" / "plan_channels.json")["latency"] < 0.65


def test_a_fit_resumes_with_its_checkpoints_cut_although_the_timings_have_changed(tmp_path, monkeypatch):
    def cut_to(count):
        monkeypatch.setattr(
            "paring.methods.channels.callback.cut_for_latency",
            lambda planner, *_: TimedCut(0.5, 0.5, dict.fromkeys(planner.order, count)),
        )
        return [
            paring.ChannelPruning(latency=0.5, round_to=4),
            paring.ASP(),
            paring.BNFolding(freeze_bn_delay=None),
            paring.QAT(),
        ]

    whole = fit(*cut_to(8), max_epochs=2)[0]
    fit(*cut_to(8), max_epochs=1)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(*cut_to(4), max_epochs=2, resume=tmp_path / "half.ckpt")[0]
    assert resumed.net.stem[0].out_channels == 8
    shapes = [{name: t.shape for name, t in module.state_dict().items()} for module in (whole, resumed)]
    assert shapes[0] == shapes[1] and all(row["pattern"] for row in paring.describe_layers(resumed.net)[1:])


def test_a_share_of_the_weights_is_taken_from_other_layers_than_a_share_of_the_macs():
    def build():
        return nn.Sequential(unit(3, 32), unit(32, 32), nn.MaxPool2d(8), unit(32, 128), unit(128, 128), head(128, 3))

    left = {}
    for goal in ("macs", "weights"):
        paring.prune_channels(model := build(), torch.randn(2, 3, 16, 16), **{goal: 0.5})
        left[goal] = paring.compressed_share(model)["weights"] / paring.compressed_share(build())["weights"]
    assert 0.45 < left["weights"] <= 0.5 < left["macs"]


@pytest.mark.parametrize("groups", [1, 2])
def test_an_input_with_hardly_any_energy_gets_no_huge_weight_from_the_refit(groups):
    body = nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 4, 1, groups=groups)
    model, x = nn.Sequential(*body), torch.randn(256, 32, 1, 1)
    model[2].weight.data[0] *= 1e-4
    model[2].bias.data[0] = 0
    largest = model[4].weight.abs().max()
    paring.prune_channels(model, x, sparsity=0.5, score="obs", refit_on=[x], exclude=["2"])
    assert model[4].weight.abs().max() < 3 * largest


def test_rescaling_after_a_refit_keeps_the_function_and_each_layers_size():
    dense, x, outputs = settled(Residual()), torch.randn(128, 3, 8, 8), []
    for rescale in (False, True):
        planner = ChannelPlanner(model := copy.deepcopy(dense), x[:2], score="obs", inputs=[x])
        planner.cut(dict.fromkeys(planner.order, 0) | {"block.conv1": 24}, [x], rescale=rescale)
        outputs.append(model(x))
        assert (model.block.conv2.weight.std() > 1.01 * dense.block.conv2.weight.std()) != rescale
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
