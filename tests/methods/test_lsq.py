"""`quant=lsq`."""

import pytest
from effects import moved
from fitting import fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {
    "quant=lsq": lambda run: (
        moved(run, "fc.weight_quantizer.log_step") and moved(run, "stem.0.activations.tensor.log_step")
    )
}


def test_the_steps_are_trained():
    seen = fit(paring.LSQ(weight_bits=3), max_epochs=1, watch=lambda net: net.fc.weight_quantizer.scale().detach())[2]
    assert (seen[0] != seen[-1]).all()
