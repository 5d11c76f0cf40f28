"""`shrink=channels` and `prune=channel`."""

import pytest
from effects import CONV
from fitting import fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def narrower(run):
    return sum(run.start(name).numel() for name in ("block.conv1.weight", f"{CONV}.weight")) < 0.7 * 32 * 48 * 9


EFFECTS = {"prune=channel": narrower, "shrink=channels": narrower}


def test_a_cut_comes_before_the_pattern_whatever_the_order_of_the_callbacks():
    conv = fit(paring.ASP(), paring.ChannelPruning(sparsity=0.5), max_epochs=1)[0].net.block.conv2
    assert conv.weight.shape[:2] == (16, 16) and paring.check_sparsity(conv.deployed().weight)
