"""`prune=magnitude`."""

import pytest
from effects import zeros
from fitting import Module, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=magnitude": lambda run: 0.3 < zeros(run, run.start) < 0.8}


def test_with_regrow_weights_come_back_until_the_last_update():
    def zeros(net):
        return float((net.block.conv2.deployed().weight == 0).float().mean())

    callback = paring.MagnitudePruning(0.5, scope="uniform", regrow=True, end_epoch=2, mini_batch_pruning_frequency=4)
    seen = fit(callback, watch=zeros)[2]
    assert max(seen[:4]) < 0.1 and seen[4:] == [0.5] * 8


def test_a_threshold_and_blocks():
    module, *_ = fit(paring.MagnitudePruning(threshold=0.03, block=(2, 4)), max_epochs=0)
    before, mask = Module().net.block.conv2.weight, module.net.block.conv2.mask
    means = before.abs().reshape(16, 2, 8, 4, 3, 3).mean((1, 3), keepdim=True)
    assert mask.reshape(16, 2, 8, 4, 3, 3).eq(means >= 0.03).all() and 0.1 < mask.float().mean() < 0.9
