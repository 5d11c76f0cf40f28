"""`prune=obs`."""

import pytest
from effects import refitted
from fitting import fit

import paring
from paring.layers.accounts import masked_share

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=obs": refitted}


def test_a_sparsity_takes_the_place_of_the_pattern():
    net = fit(paring.SecondOrderPruning(0.7, iterations=3), max_epochs=0)[0].net
    assert masked_share(net) == pytest.approx(0.7, abs=1e-3) and not paring.check_sparsity(net.block.conv2.mask)
