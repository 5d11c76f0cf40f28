"""`quant=qat`."""

import pytest
from effects import RANGE, moved
from fitting import LOADER, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"quant=qat": lambda run: moved(run, f"{RANGE}.accum")}


def test_training_moves_the_ranges_unless_the_rate_stops_it():
    def steps(**options):
        return fit(paring.QAT(**options), max_epochs=1, watch=lambda net: float(net.stem[0].input_quantizer.scale()))[2]

    peaks = [float(x.abs().max()) / 127 for x, _ in LOADER]
    assert steps(moving_rate=0) == pytest.approx(peaks) and steps() != pytest.approx(peaks)
