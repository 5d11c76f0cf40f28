import itertools

import pytest
import torch

from paring import nm_mask
from paring.algorithms.permutation import search_permutation
from paring.algorithms.reconstruction import Reconstruction
from paring.algorithms.sparsity_budget import share_sparsity


def test_reconstruction_is_least_squares_on_its_mask_and_beats_refitted_magnitude():
    x, weight = torch.randn(400, 32) @ (torch.eye(32) + 0.3 * torch.randn(32, 32)), torch.randn(6, 32)
    y = x @ weight.T

    def refitted_error(mask):
        fits = [x[:, kept] @ torch.linalg.lstsq(x[:, kept], y[:, [row]]).solution for row, kept in enumerate(mask)]
        return float((torch.cat(fits, 1) - y).square().sum())

    solver = Reconstruction((x.T @ x)[None], 1e-4, steady=False)
    found, mask = solver.solve(weight[None], (y.T @ x)[None], lambda s: nm_mask(s[0])[None], 100)
    error = float((x @ found[0].T - y).square().sum())
    assert not found[~mask].any() and mask.sum() == 96
    assert error == pytest.approx(refitted_error(mask[0]), rel=1e-3)
    assert error < 0.85 * refitted_error(nm_mask(weight))


@pytest.mark.parametrize("seed", range(5))
def test_no_swap_improves_the_permutation_found(seed):
    scores = torch.rand(6, 12, generator=torch.Generator().manual_seed(seed)) * torch.linspace(0.1, 2, 12)
    order = search_permutation(scores, 2, 4)

    def kept(columns):
        return float((scores[:, columns] * nm_mask(scores[:, columns])).sum())

    assert sorted(order.tolist()) == list(range(12))
    assert kept(order) > kept(torch.arange(12))
    for i, j in itertools.combinations(range(12), 2):
        swapped = order.clone()
        swapped[[i, j]] = order[[j, i]]
        assert kept(swapped) <= kept(order) + 1e-3


def test_zeros_go_where_they_cost_least_and_add_up():
    errors = torch.tensor([[1.0, 3.0, 9.0], [0.1, 0.3, 0.9], [1.0, 3.0, 9.0]])
    ratios = share_sparsity([0.25, 0.5, 0.75], errors, [1000, 1000, 4000], 0.5)
    assert round(1000 * ratios[0] + 1000 * ratios[1] + 4000 * ratios[2]) == 3000
    assert ratios[1] > ratios[2] > ratios[0]
