"""`prune=rigl`."""

import pytest
from effects import sparse_and_untrained
from fitting import fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=rigl": sparse_and_untrained}


def masks_and_weights(**options):
    callback = paring.RigL(0.8, mini_batch_pruning_frequency=3, **options)
    return fit(callback, watch=lambda net: (net.block.conv2.mask.clone(), net.block.conv2.deployed().weight.clone()))[2]


def test_each_update_moves_a_falling_share_and_grows_weights_from_zero():
    masks, weights = zip(*masks_and_weights(), strict=True)
    assert len({int(mask.sum()) for mask in masks}) == 1
    grown = {step: masks[step] & ~masks[step - 1] for step in range(1, 12) if not masks[step].equal(masks[step - 1])}
    assert list(grown) == [3, 6]
    for step, share in ((3, 0.225), (6, 0.075)):
        assert share / 2 < grown[step].sum() / masks[0].sum() <= share and not weights[step][grown[step]].any()
        assert weights[step + 1][grown[step]].any()
    dropped, before = masks[2] & ~masks[3], weights[2].abs()
    assert before[dropped].max() <= before[masks[2]].quantile(0.23)


def test_with_no_drop_the_random_mask_stays():
    masks = [mask for mask, _ in masks_and_weights(drop=0)]
    assert masks[0].equal(masks[-1]) and 0.7 < 1 - masks[0].float().mean() < 0.95
