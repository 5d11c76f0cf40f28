"""`ema=ema`."""

import pytest
import torch
from effects import NORM
from fitting import Module, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def averaged(run):
    average = run.last["callbacks"]["EMA"]["average"][f"{NORM}.bias"]
    return run.final(f"{NORM}.bias").equal(average) and not average.equal(run.live(f"{NORM}.bias"))


EFFECTS = {"ema=ema": averaged}


def test_the_ema_is_the_warmed_up_average_and_sparse():
    pruning = paring.GradualPruning(0.5, scope="uniform", mini_batch_pruning_frequency=2)
    module, _, seen = fit(paring.EMA(0.4), pruning, watch=lambda net: net.fc.weight.detach().clone())
    average = Module().net.fc.weight
    for step, weight in enumerate(seen):
        decay = min(0.4, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(module.net.fc.weight, average)
    assert paring.calculate_density(module.net.fc.deployed().weight) == 0.5
