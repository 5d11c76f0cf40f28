"""`prune=gradual`."""

import pytest
from effects import zeros
from fitting import fit

import paring
from paring.layers.accounts import masked_share

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=gradual": lambda run: zeros(run, run.start) == 0 and zeros(run, run.live) > 0.7}


def test_the_window_limits_updates_and_the_mask_lasts():
    callback = paring.GradualPruning(
        0.8, initial_sparsity=0.16, start_epoch=1, end_epoch=2.5, mini_batch_pruning_frequency=2
    )
    assert fit(callback, watch=masked_share)[2] == pytest.approx(
        [0] * 4 + [0.16] * 2 + [0.72] * 2 + [0.8] * 4, abs=1e-3
    )
