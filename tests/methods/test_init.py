"""`prune=init`, and the scores that it is for."""

import copy

import pytest
import torch
import torch.nn.functional as F
from effects import sparse_and_untrained
from fitting import fit
from networks import conv_bn
from torch import nn

import paring
from paring.algorithms.scores import erk_sparsities, lamp
from paring.cli.main import main
from paring.layers.adoption import make_compressible
from paring.layers.compressed import masked_layers
from paring.layers.gradients import Evidence
from paring.layers.scores import scores_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=init": sparse_and_untrained}


def test_scores_equal_their_formulas():
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.ReLU(), nn.Linear(5, 3, bias=False))
    x, y, (first, second) = torch.randn(6, 4), torch.arange(6) % 3, (w.detach().clone() for w in model.parameters())
    each = torch.stack(
        [torch.autograd.grad(F.cross_entropy(model(a), b), model[0].weight)[0] for a, b in zip(x, y, strict=True)]
    )
    paths = first.abs() * second.abs().sum(0)[:, None]
    expected = {
        "snip": (first * each.mean(0)).abs(),
        "taylor": (first * each).square().mean(0),
        "synflow": paths / paths.sum(),
    }
    evidence = Evidence(lambda: [x], lambda: [(x[:4], y[:4]), (x[4:], y[4:])])
    for name, scores in expected.items():
        torch.testing.assert_close(scores_of(model, make_compressible(model), name, evidence)["0"], scores)
    assert lamp(torch.tensor([[1.0, -3.0, 2.0]])).tolist() == [pytest.approx([1 / 14, 1, 4 / 13])]


def test_erk_keeps_weights_in_proportion_to_the_sum_of_a_layers_sizes():
    shapes, counts = [(300, 784), (100, 300), (10, 100)], torch.tensor([235200, 30000, 1000])
    kept = counts * (1 - torch.tensor(erk_sparsities(shapes, 0.9)))
    assert kept.tolist() == pytest.approx([25620 * 1084 / 1484, 25620 * 400 / 1484, 1000], rel=1e-4)


@pytest.mark.parametrize(("score", "empties"), [("synflow", False), ("magnitude", True)])
def test_synflow_keeps_every_layer_where_magnitudes_empty_one(score, empties):
    module, _, seen = fit(paring.PruningAtInit(0.99, score=score), watch=lambda net: net.fc.mask.clone())
    assert any(layer.mask.sum() == 1 for layer in masked_layers(module.net).values()) == empties  # its best stays
    assert seen[0].equal(seen[-1])


def test_movement_keeps_the_weights_that_training_pushes_away_from_zero():
    by_movement, by_size = (
        fit(paring.GradualPruning(0.5, score=score, mini_batch_pruning_frequency=2))[0].net.block.conv2.mask
        for score in ("movement", "magnitude")
    )
    assert 0.1 < (by_movement != by_size).float().mean() < 0.9


def curvature(weight, hessian):
    return weight * hessian


def test_a_score_that_names_something_unknown_is_refused_before_any_work(tmp_path, tiny, capsys):
    assert main(["train", *tiny, "prune=init", f"prune.score={__name__}.curvature", f"hydra.run.dir={tmp_path}"]) != 0
    message = capsys.readouterr().err
    assert "hessian" in message and "gradient, fisher" in message and not list(tmp_path.glob("checkpoints/*"))


def test_snip_ranks_by_the_gradient_of_a_training_step():
    model = torch.nn.Sequential(*conv_bn(3, 8), torch.nn.Flatten(), torch.nn.Linear(512, 3)).eval()
    inputs, labels = torch.randn(16, 3, 8, 8), torch.arange(16) % 3
    reference = copy.deepcopy(model).train()
    torch.nn.functional.cross_entropy(reference(inputs), labels).backward()
    layers = make_compressible(model, inputs)
    scores = scores_of(model, layers, "snip", Evidence(lambda: [inputs], lambda: [(inputs, labels)]))
    for name, score in scores.items():
        weight = reference.get_parameter(f"{name}.weight")
        torch.testing.assert_close(score, (weight * weight.grad).abs().detach())
