import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paring import ParingError, calculate_density, check_sparsity, nm_mask
from paring.algorithms.schedule import cubic_sparsity
from paring.formats.unstructured import block_masks, global_masks, threshold_mask


@st.composite
def weights(draw):
    """Few distinct magnitudes, so that ties and zeros are common."""
    shape = draw(st.tuples(st.integers(1, 9), st.integers(1, 11))) + draw(st.sampled_from([(), (2,), (2, 2)]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    spread = draw(st.sampled_from([2, 1000]))
    return torch.randint(-spread, spread + 1, shape, generator=generator).float()


def tiles(weight, rows, m):
    for position in itertools.product(*map(range, weight.shape[2:])):
        for top, left in itertools.product(range(0, weight.shape[0], rows), range(0, weight.shape[1], m)):
            yield (slice(top, top + rows), slice(left, left + m), *position)


PATTERNS = st.sampled_from([(1, 2), (1, 4), (2, 4), (3, 4), (2, 3), (3, 8)])


@given(weights(), PATTERNS)
def test_mask_1d_keeps_the_largest_of_each_group_of_input_channels(weight, pattern):
    n, m = pattern
    mask = nm_mask(weight, n, m)
    for place in tiles(weight, 1, m):
        group = weight[place][0].abs().tolist()
        expected = sorted(sorted(range(len(group)), key=lambda i: (-group[i], i))[:n])
        assert mask[place][0].nonzero().flatten().tolist() == expected


@given(weights(), PATTERNS)
def test_mask_2d_greedy_follows_its_definition(weight, pattern):
    n, m = pattern
    mask = nm_mask(weight, n, m, "mask_2d_greedy")
    for place in tiles(weight, m, m):
        tile = weight[place].abs()
        expected = torch.zeros_like(tile, dtype=torch.bool)
        for row, column in sorted(itertools.product(*map(range, tile.shape)), key=lambda at: -tile[at]):
            expected[row, column] = expected[row].sum() < n and expected[:, column].sum() < n
        assert mask[place].equal(expected)
    assert check_sparsity(weight * mask, n, m, dims=2)


ALL_TILES = torch.tensor(list(itertools.product((0.0, 1.0), repeat=16))).reshape(-1, 4, 4)


@given(weights(), st.integers(1, 3))
def test_mask_2d_best_keeps_as_much_as_any_valid_tile(weight, n):
    valid = ALL_TILES[(ALL_TILES.sum(1) == n).all(1) & (ALL_TILES.sum(2) == n).all(1)]
    assert len(valid) == (90 if n == 2 else 24)
    mask = nm_mask(weight, n, 4, "mask_2d_best")
    for place in tiles(weight, 4, 4):
        tile = weight[place].abs()
        assert (tile * mask[place]).sum() == (valid[:, : len(tile), : tile.shape[1]] * tile).sum((1, 2)).max()
    assert check_sparsity(weight * mask, n, 4, dims=2)


def test_a_row_or_a_column_that_is_too_full_fails_the_check():
    weight = torch.zeros(4, 4)
    weight[:3, 0] = 1
    assert check_sparsity(weight) and not check_sparsity(weight, dims=2)
    assert not check_sparsity(weight.T) and not check_sparsity(weight.T, dims=2)
    assert calculate_density(weight) == 3 / 16


def test_groups_do_not_run_along_the_flattened_kernel():
    weight = torch.zeros(1, 4, 2, 2)
    weight[0, :, 0, 0] = 1
    assert not check_sparsity(weight)


@pytest.mark.parametrize(
    ("n", "m", "algo"), [(4, 4, "mask_1d"), (0, 4, "mask_1d"), (2, 8, "mask_2d_best"), (2, 4, "x")]
)
def test_impossible_patterns_are_refused(n, m, algo):
    with pytest.raises(ParingError):
        nm_mask(torch.ones(8, 8), n, m, algo)


@given(st.lists(weights(), min_size=1, max_size=3), st.floats(0, 0.999))
def test_global_masks_remove_exactly_the_smallest_and_empty_no_layer(tensors, sparsity):
    masks = global_masks([tensor.abs() for tensor in tensors], sparsity)
    entries = sorted(
        (abs(v), t, i) for t, tensor in enumerate(tensors) for i, v in enumerate(tensor.flatten().tolist())
    )
    best = {t: (value, t, i) for value, t, i in entries}.values()
    expected = [entry[1:] for entry in entries if entry not in best][: round(sparsity * len(entries))]
    removed = [(t, i) for t, mask in enumerate(masks) for i, kept in enumerate(mask.flatten()) if not kept]
    assert removed == sorted(expected)


@given(weights(), st.tuples(st.integers(1, 4), st.integers(1, 4)))
def test_blocks_are_scored_by_their_mean_and_go_whole(weight, block):
    (mask,) = block_masks([weight.abs()], 0.5, block)
    means = {True: [], False: []}
    for place in tiles(weight, *block):
        assert mask[place].all() or not mask[place].any()
        means[bool(mask[place].all())].append(float(weight[place].abs().mean()))
    assert len(means[True]) == 1 or abs((~mask).sum() - round(mask.numel() / 2)) <= block[0] * block[1] / 2
    assert max(means[False], default=0) <= min(means[True]) + 1e-3


def test_a_threshold_keeps_what_reaches_it_and_never_empties_a_layer():
    scores = torch.tensor([[0.1, 0.5, 0.7]])
    assert threshold_mask(scores, 0.5).tolist() == [[False, True, True]]
    assert threshold_mask(scores, 9).tolist() == [[False, False, True]]


def test_the_cubic_schedule():
    assert [cubic_sparsity(t, 0.1, 0.9) for t in (0, 0.5, 1, 2)] == pytest.approx([0.1, 0.8, 0.9, 0.9])
