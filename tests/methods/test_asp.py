"""`prune=asp`."""

import pytest
from effects import refitted
from fitting import LOADER, Module, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=asp": refitted}


def test_a_refit_is_nearer_the_dense_model_than_plain_masks():
    x = LOADER.dataset.tensors[0]
    plain, fitted = (fit(paring.ASP(refit=refit), max_epochs=0)[0].net.eval()(x) for refit in (False, True))
    dense = Module().net.eval()(x)
    assert (fitted - dense).norm() < 0.5 * (plain - dense).norm()
