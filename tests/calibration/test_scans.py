import copy
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from networks import Attending, Mobile, PreActivation, Residual, Shared, Untraceable, head, settled
from torch import nn
from torch.nn.utils import prune

import paring
from paring.algorithms import budgets
from paring.calibration.scans import fusion, scanner
from paring.calibration.scans.probes import Probe, multiples_below_one
from paring.calibration.scans.tables import require_match
from paring.graph.walker import Walker
from paring.models.cifar_resnet import resnet20
from paring.records.scans import read_table


def sample(model):
    x = torch.randn(40, 3, 8, 8) + torch.randn(40, 3, 1, 1)
    return [(x, model(x.clone()).argmax(1))]


@pytest.fixture(autouse=True)
def batches_of_13(monkeypatch):
    """The last holds one image."""
    monkeypatch.setattr(scanner, "_VALUES_PER_BATCH", 13 * 3 * 8 * 8)


@torch.no_grad()
def assert_scan_equals_prune_evaluate_restore(model, memory_mb=100):
    ((x, labels),) = batches = sample(model)
    before, dense = copy.deepcopy(model.state_dict()), model(x.clone()).log_softmax(1)
    table = paring.Scanner(model, batches, memory_mb=memory_mb).scan(paring.probes_for("unstructured", [0.5, 0.9]))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not paring.describe_layers(model)
    for names, curve in [([name], curve) for name, curve in table["layers"].items()] + [
        (table["layers"], table["whole_model"])
    ]:
        for point in curve:
            for name in names:
                module = model.get_submodule(name)
                weight = getattr(module, "in_proj_weight", None) if hasattr(module, "out_proj") else module.weight
                weight.mul_(prune.L1Unstructured(point["sparsity"]).compute_mask(weight, torch.ones_like(weight)))
            output = model(x.clone()).log_softmax(1)
            model.load_state_dict(before)
            divergence = F.kl_div(output, dense, log_target=True, reduction="batchmean")
            assert point["accuracy"] == int((output.argmax(1) == labels).sum()) / 40
            assert [point["loss"], point["divergence"]] == pytest.approx(
                [float(F.nll_loss(output, labels)), float(divergence)], rel=1e-3, abs=1e-5
            )


@pytest.mark.parametrize("memory_mb", [0, 100])
@pytest.mark.parametrize(
    "make",
    [Residual, Mobile, PreActivation, Shared, Untraceable, Attending, pytest.param(resnet20, marks=pytest.mark.long)],
)
def test_the_scan_equals_prune_evaluate_restore_and_leaves_the_model_alone(make, memory_mb):
    torch.set_num_threads(2)
    assert_scan_equals_prune_evaluate_restore(settled(make()), memory_mb)


def test_the_scan_runs_fused_convs_on_whole_batches(monkeypatch):
    run, sizes = fusion._FusedConv.run, set()
    monkeypatch.setattr(fusion._FusedConv, "run", lambda *args: sizes.add(len(args[2])) or run(*args))
    model = settled(resnet20())
    with torch.inference_mode():
        assert_scan_equals_prune_evaluate_restore(model)
    assert sizes == {13, 2, 1}  # the batches, the example that finds the layers' order, and the walker's trial
    assert paring.Scanner(model, sample(model)).mapper is scanner.across_threads


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.fc = nn.Conv2d(3, 16, 2), nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16 * 7 * 7, 4)

    def forward(self, x):
        x = self.conv(self.stem(x).relu())
        return self.fc(x.view(x.size(0), -1))


def test_a_model_that_views_its_maps_gets_the_fast_path_too():
    assert_scan_equals_prune_evaluate_restore(model := Viewing())
    assert paring.Scanner(model, sample(model)).mapper is scanner.across_threads


class Unusual(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.stem, self.a, self.b = (nn.Conv2d(inputs, 16, 3, padding=1) for inputs in (3, 16, 16))
        self.early, self.late, self.head, self.body = nn.Tanh(), nn.Tanh(), head(16, 4), body

    def forward(self, x):
        return 20 * self.head(self.body(self, x))


def plainly(net, x):
    return net.late(net.b(net.a(net.early(net.stem(x)))))


def adding_to_an_alias(net, x):
    features = [x := net.stem(x)]
    x += net.a(x).relu()
    return net.b(features[0])


def writing_through_a_view(net, x):
    y = net.a(x := net.stem(x))
    half = y.chunk(2, 1)[0]
    half.mul_(net.b(x)[:, :8].sigmoid())
    return y


def writing_through_a_later_view(net, x):
    y = net.a(x := net.stem(x))
    return net.b(x)[:, :8].repeat(1, 2, 1, 1) * y.chunk(1, 1)[0].add_(1)


def writing_to_the_input(net, x):
    return plainly(net, x.sub_(0.5))


def writing_to_the_input_untraceably(net, x):
    x /= 2
    return plainly(net, x) if x.size(1) == 3 else x


def by_keyword(net, x):
    return net.b(input=net.a(net.stem(x)))


@pytest.mark.parametrize(
    "body",
    [
        adding_to_an_alias,
        writing_through_a_view,
        writing_through_a_later_view,
        writing_to_the_input,
        writing_to_the_input_untraceably,
        by_keyword,
    ],
)
def test_a_forward_that_a_graph_can_get_wrong_is_scanned_right(body):
    assert_scan_equals_prune_evaluate_restore(Unusual(body))


@pytest.mark.parametrize("where", ["before", "after", "across"])
def test_hooks_take_effect_in_a_scan(where):
    torch.set_num_threads(3)
    model, held = Unusual(plainly), {}
    if where == "before":
        model.register_forward_pre_hook(lambda _, args: 4 * args[0])
    elif where == "after":
        model.register_forward_hook(lambda _, args, y: y / 3)
    else:
        model.early.register_forward_hook(lambda _, args, y: held.update(y=y))
        model.late.register_forward_hook(lambda _, args, y: y + held["y"])
    assert_scan_equals_prune_evaluate_restore(model)


def test_a_copy_of_a_scanner_is_on_its_own():
    model = settled(resnet20())
    scanner = paring.Scanner(model, sample(model))
    twin, plans = copy.deepcopy(scanner), [{"layer1.0.conv1": Probe("unstructured", s)} for s in (0.5, 0.9)]
    assert [twin.evaluate(plan) for plan in plans] == [scanner.evaluate(plan) for plan in plans[::-1]][::-1]


def test_a_kernel_that_is_wrong_here_is_not_used(monkeypatch):
    run = fusion._FusedConv.run
    monkeypatch.setattr(fusion._FusedConv, "run", lambda *args: run(*args) * 1.01)
    assert_scan_equals_prune_evaluate_restore(settled(resnet20()))


def test_threads_change_no_figure_and_are_given_back():
    model, curves = settled(resnet20()), []
    batches = sample(model)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        curves.append(paring.Scanner(model, batches).scan(paring.probes_for("unstructured", [0.5]))["layers"])
        with ThreadPoolExecutor() as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == threads
    assert curves[0] == curves[1]


@pytest.mark.parametrize("at", [3, 7], ids=["moving on", "evaluating"])
def test_a_scanner_is_still_right_after_an_interruption(monkeypatch, at):
    model = settled(Residual())
    scanner, run, calls = paring.Scanner(model, sample(model)), Walker._follow, itertools.count(1)
    plan, unharmed = {"block.conv2": Probe("unstructured", 0.9)}, scanner.evaluate({})
    expected = scanner.evaluate(plan)
    scanner.evaluate({})

    def interrupted(*args):
        if next(calls) == at:
            raise KeyboardInterrupt
        return run(*args)

    monkeypatch.setattr(Walker, "_follow", interrupted)
    with pytest.raises(KeyboardInterrupt):
        scanner.evaluate(plan)
    assert [scanner.evaluate(plan), scanner.evaluate({})] == [expected, unharmed]


@pytest.mark.parametrize(("kind", "level"), [("filter", 0.5), ("nm", 1), ("bits", 3)])
@torch.no_grad()
def test_the_other_kinds_of_damage(kind, level):
    model = settled(Residual())
    ((x, labels),) = batches = sample(model)
    table = paring.Scanner(model, batches).scan(paring.probes_for(kind, [level]))
    weight = model.block.conv1.weight
    if kind == "filter":  # a removed channel emits no BN shift
        gone = weight.abs().sum((1, 2, 3)).argsort()[:16]
        model.block.bn1.register_forward_hook(lambda _, args, y: y.index_fill(1, gone, 0))
    elif kind == "nm":
        weight.mul_(paring.nm_mask(weight, 1, 4))
    else:
        weight.copy_(
            torch.fake_quantize_per_channel_affine(
                weight, weight.abs().amax((1, 2, 3)) / 3, torch.zeros(32).int(), 0, -3, 3
            )
        )
    assert table["layers"]["block.conv1"][0]["loss"] == pytest.approx(
        float(F.cross_entropy(model(x), labels)), rel=1e-5
    )
    assert ("stem.0" in table["layers"]) == (kind != "nm")


def test_a_scan_goes_on_from_its_own_table_only():
    model = settled(Residual())
    batches, probes = sample(model), paring.probes_for("unstructured", [0.5])
    whole = paring.Scanner(model, batches).scan(probes)
    marked = {**whole, "layers": {"stem.0": ["kept"]}}
    resumed = paring.Scanner(model, batches).scan(probes, earlier=copy.deepcopy(marked))
    assert resumed["layers"] == {**whole["layers"], "stem.0": ["kept"]}
    model.fc.bias.data += 1
    assert paring.Scanner(model, batches).scan(probes, earlier=marked)["layers"]["stem.0"] != ["kept"]


TABLE = {
    "format": 1,
    "baseline": 0.8,
    "layers": {
        "tough": [{"sparsity": s, "accuracy": a} for s, a in ((0.25, 0.82), (0.5, 0.8), (0.75, 0.72))],
        "noisy": [{"sparsity": s, "accuracy": a} for s, a in ((0.25, 0.72), (0.5, 0.8), (0.75, 0.4))],
    },
}
CURVES, SIZES = budgets.curves_of(TABLE, "accuracy", {"tough": 1, "noisy": 1}), {"tough": 300, "noisy": 100}


def test_a_threshold_reads_monotone_interpolated_relative_losses():
    assert budgets.ratios_within(CURVES, 0.05) == pytest.approx({"tough": 0.625, "noisy": 0.125})
    assert budgets.ratios_within(CURVES, 0.3) == pytest.approx({"tough": 0.75, "noisy": 0.625})
    assert multiples_below_one(0.2) == [0.2, 0.4, 0.6, 0.8]


@pytest.mark.parametrize("target", [0.1, 0.5, 0.7, 0.95])
def test_a_target_is_met_exactly(target):
    ratios = budgets.ratios_for_sparsity(CURVES, SIZES, target)
    assert budgets.weighted_mean(ratios, SIZES) == pytest.approx(target) and ratios["tough"] > ratios["noisy"]


def test_the_sparsest_plan_is_the_one_that_the_whole_model_allows():
    ratios = budgets.sparsest_within(CURVES, SIZES, lambda plan: plan["noisy"] <= 0.125)
    assert 0.495 < budgets.weighted_mean(ratios, SIZES) <= 0.5


def test_bits_fit_the_budget():
    layers = {n: [{"bits": b, "divergence": k / 4**b} for b in (2, 4, 8)] for n, k in (("tough", 1), ("noisy", 100))}
    curves = budgets.curves_of({"kind": "bits", "layers": layers}, "divergence", SIZES)
    assert budgets.bits_for_size(curves, SIZES, 5 / 32) == {"tough": 4, "noisy": 8}
    with pytest.raises(paring.ParingError, match="out of reach"):
        budgets.bits_for_size(curves, SIZES, 1 / 32)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = json.dumps(TABLE, indent=1).replace("0.25", "25e-2").replace("\n", "\r\n")
    (tmp_path / "sensitivity.json").write_bytes(text.encode(encoding))
    assert read_table(tmp_path) == TABLE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer"),
        ({"baseline": 80}, "baseline"),
        ({"kind": "filter"}, "kind"),
        ({"weights_hash": "b"}, "other weights"),
        ({"layers": {"tough": TABLE["layers"]["tough"]}}, "lacks noisy"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, change, message):
    (tmp_path / "sensitivity.json").write_text(json.dumps({**TABLE, "weights_hash": "a", **change}))
    with pytest.raises(paring.ParingError, match=message):
        require_match(read_table(tmp_path), "unstructured", "a", SIZES)


def two_convs_into_one_sum(net, x):
    x = net.stem(x).relu()
    return (net.a(x) + net.b(x)).relu()


def test_a_conv_that_fusion_moves_behind_another_is_damaged_too():
    assert_scan_equals_prune_evaluate_restore(Unusual(two_convs_into_one_sum))


class Carrier:
    def __init__(self, value):
        self.value = value


class Carrying(nn.Module):
    """Passes its values on in an object of its own, which each block changes."""

    def __init__(self, width=None):
        super().__init__()
        self.is_first, self.linear = width is not None, nn.Linear(width or 16, 16)

    def forward(self, given):
        if self.is_first:
            return Carrier(self.linear(given.flatten(1)))
        given.value = given.value + self.linear(given.value).relu()
        return given


class Carried(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.fc = nn.Sequential(Carrying(3 * 8 * 8), Carrying(), Carrying()), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc(self.blocks(x).value)


class Remembering(nn.Module):
    """Keeps its skip connections in a dict, which threads would share."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.kept = nn.Linear(3 * 8 * 8, 64), nn.Linear(64, 64), {}

    def forward(self, x):
        self.kept["down"] = x = self.down(x.flatten(1))
        return self.up(x) + self.kept["down"]


@pytest.mark.parametrize("make", [Carried, Remembering])
def test_a_model_that_keeps_values_outside_its_arguments_is_scanned_right_in_one_thread(make):
    torch.set_num_threads(2)
    assert_scan_equals_prune_evaluate_restore(model := make())
    assert paring.Scanner(model, sample(model)).mapper is map


def test_a_value_that_a_hook_keeps_is_noticed_in_batches_of_one():
    model, held = Unusual(plainly), {}
    model.early.register_forward_hook(lambda _, args, y: held.update(y=y.mean((2, 3), keepdim=True)))
    model.late.register_forward_hook(lambda _, args, y: y + held["y"])
    batches = [(torch.randn(1, 3, 8 + extra, 8) + extra, torch.tensor([0])) for extra in range(4)]
    table = paring.Scanner(model, batches).scan([Probe("unstructured", 0.0)])
    assert all(curve[0]["divergence"] < 1e-6 for curve in table["layers"].values())
