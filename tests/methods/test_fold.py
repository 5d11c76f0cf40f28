"""`fold=fast`, `exact` and `auto`."""

import pytest
from effects import NORM
from fitting import fit
from lightning.pytorch.callbacks import LambdaCallback

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def folded(run, exact=False):
    batches = run.live(f"{NORM}.num_batches_tracked") - run.start(f"{NORM}.num_batches_tracked")
    seen = run.last["global_step"] * run.setting("trainer")["accumulate_grad_batches"]
    return (
        run.live(f"{NORM}.frozen_flag")
        and 0 < batches < seen
        and run.last["paring"]["recipe"]["fold"]["exact"] == exact
    )


EFFECTS = {
    "fold=auto": lambda run: run.setting("quant")["kind"] == "none" or folded(run),
    "fold=fast": folded,
    "fold=exact": lambda run: folded(run, exact=True),
}


def test_the_freeze_counts_optimizer_steps():
    seen = fit(
        paring.BNFolding(freeze_bn_delay=2),
        watch=lambda net: int(net.stem[1].num_batches_tracked),
        accumulate_grad_batches=2,
    )[2]
    assert seen == [1, 2, 3] + [4] * 9


def test_a_choice_by_hand_outlasts_the_delay():
    folding = paring.BNFolding(freeze_bn_delay=0)
    by_hand = LambdaCallback(on_train_epoch_end=lambda *_: folding.unfreeze_bn())
    assert fit(folding, by_hand, watch=lambda net: net.stem[1].frozen)[2] == [True] * 4 + [False] * 8
