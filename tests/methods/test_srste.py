"""`prune=srste`."""

import pytest
import torch
from effects import CONV, zeros
from fitting import fit
from networks import Residual

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pruned_weights_learn(run):
    """They are pruned at both ends, so only a gradient through the mask can have raised one."""
    pruned = ~run.start(f"{CONV}.mask") & ~run.live(f"{CONV}.mask")
    grown = run.live(f"{CONV}.weight").abs() > run.start(f"{CONV}.weight").abs()
    return zeros(run, run.live) == 0.5 and grown[pruned].any()


EFFECTS = {"prune=srste": pruned_weights_learn}


def test_srste_masks_move_and_always_hold_the_pattern():
    seen = fit(paring.SRSTE(), watch=lambda net: net.block.conv1.mask.clone())[2]
    assert all(paring.check_sparsity(mask) for mask in seen) and not seen[0].equal(seen[-1])


def test_srste_adds_decay_to_pruned_weights_only():
    model = Residual()
    paring.prune_nm(model, straight_through=True)
    model(torch.randn(4, 3, 8, 8)).sum().backward()
    layer = model.block.conv1
    before = layer.weight.grad.clone()
    paring.decay_pruned_weights(model, 0.5)
    assert before[~layer.mask].any()
    torch.testing.assert_close(layer.weight.grad, before + 0.5 * layer.weight * ~layer.mask)
