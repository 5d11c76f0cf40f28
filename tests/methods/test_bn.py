"""`bn=auto` and `bn=reestimate`."""

import pytest
import torch
from effects import NORM, all_new
from fitting import LOADER, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
VARIANCE = f"{NORM}.running_var"


def after_pruning(run):
    pruned = any(run.setting(group)["kind"] != "none" for group in ("shrink", "prune"))
    return not pruned or all_new(run.start(VARIANCE), run.dense(VARIANCE))


def at_the_end(run):
    average = run.last["callbacks"].get("EMA", {}).get("average", {}).get(VARIANCE, run.live(VARIANCE))
    return after_pruning(run) and all_new(run.final(VARIANCE), average)


EFFECTS = {"bn=auto": after_pruning, "bn=reestimate": at_the_end}


def test_the_statistics_are_those_of_the_final_weights():
    net = fit(paring.BNReestimation(at_end=True), max_epochs=1)[0].net
    torch.testing.assert_close(net.stem[1].running_mean, net.stem[0](LOADER.dataset.tensors[0]).mean((0, 2, 3)))
