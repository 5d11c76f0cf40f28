"""`prune=sensitive`."""

import pytest
from effects import zeros
from fitting import fit

import paring
from paring.layers.accounts import masked_share

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {
    "prune=sensitive": lambda run: abs(zeros(run, run.start) - float((~run.start("fc.mask")).float().mean())) > 0.05
}


def test_the_layers_share_the_target_unevenly():
    net = fit(paring.SensitivePruning(0.6, delta_rate=0.3), max_epochs=0)[0].net
    shares = [row["masked"] for row in paring.describe_layers(net)]
    assert masked_share(net) == pytest.approx(0.6, abs=1e-3) and max(shares) > min(shares) + 0.2
