import copy
import json

import pytest
import torch
import torch.nn.functional as F
from networks import Attending, Mobile, PreActivation, Residual, Shared, Untraceable, settled
from torch.nn.utils import prune

import paring
from paring.analysis import budgets
from paring.analysis.probes import multiples_below_one
from paring.analysis.tables import read_table, require_match
from paring.models.cifar_resnet import resnet20


def sample(model):
    x = torch.randn(40, 3, 8, 8) + torch.randn(40, 3, 1, 1)
    return [(x, model(x).argmax(1))]


@pytest.mark.parametrize("memory_mb", [0, 100])
@pytest.mark.parametrize("make", [Residual, Mobile, PreActivation, Shared, Untraceable, Attending, resnet20])
@torch.no_grad()
def test_the_scan_equals_prune_evaluate_restore_and_leaves_the_model_alone(make, memory_mb):
    model = settled(make())
    ((x, labels),) = batches = sample(model)
    before, dense = copy.deepcopy(model.state_dict()), model(x).log_softmax(1)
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
            output = model(x).log_softmax(1)
            model.load_state_dict(before)
            divergence = F.kl_div(output, dense, log_target=True, reduction="batchmean")
            assert point["accuracy"] == int((output.argmax(1) == labels).sum()) / 40
            assert [point["loss"], point["divergence"]] == pytest.approx(
                [float(F.nll_loss(output, labels)), float(divergence)], rel=1e-3, abs=1e-5
            )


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
    assert budgets.overall(ratios, SIZES) == pytest.approx(target) and ratios["tough"] > ratios["noisy"]


def test_the_sparsest_plan_is_the_one_that_the_whole_model_allows():
    ratios = budgets.sparsest_within(CURVES, SIZES, lambda plan: plan["noisy"] <= 0.125)
    assert 0.495 < budgets.overall(ratios, SIZES) <= 0.5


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
