"""The plain functions take the loader that the model was trained on."""

import copy

import pytest
import torch
from networks import Residual
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paring
from paring.graph.loaders import stored_inputs

X, Y = torch.linspace(-1, 1, 16 * 3 * 8 * 8).sin().mul(99).sin().reshape(16, 3, 8, 8), torch.arange(16) % 3
LOADERS = {
    "pairs": lambda: DataLoader(TensorDataset(X, Y), 8),
    "alone": lambda: DataLoader(TensorDataset(X), 8),
    "dicts": lambda: DataLoader([{"image": x, "label": y} for x, y in zip(X, Y, strict=True)], 8),
    "once": lambda: zip(X.split(8), Y.split(8), strict=True),
}


def compress(model, batches):
    torch.manual_seed(0)
    paring.prune_channels(model, X[:2], sparsity=0.25, score="obs", refit_on=batches())
    paring.prune_nm(model, score="wanda", batches=batches())
    paring.prune_obs(model, batches(), sparsity=0.6)
    paring.reestimate_bn(model, batches())
    paring.quantize(model, example_input=X[:2], weight_quantize_type="fixed", activation_quantize_type="fixed")
    paring.calibrate(model, batches())
    paring.round_weights(model, batches())
    paring.round_in_turn(model, batches())
    return model.state_dict()


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.long
def test_a_loader_gives_the_model_that_its_inputs_give(kind):
    model = Residual().eval()
    expected = compress(copy.deepcopy(model), lambda: X.split(8))
    torch.testing.assert_close(compress(model, LOADERS[kind]), expected, rtol=0, atol=0)


class Shifted(nn.Linear):
    def forward(self, x, shift=0):
        return super().forward(x) + shift


def test_a_batch_with_two_readings_is_refused():
    x, shift, labels = torch.ones(4, 2), torch.ones(4, 3), torch.arange(4)
    (inputs,) = stored_inputs(Shifted(2, 3), DataLoader(TensorDataset(x, shift, labels), 4))
    assert [part.shape for part in inputs] == [x.shape, shift.shape]
    with pytest.raises(paring.ParingError, match="unclear which are labels"):
        stored_inputs(Shifted(2, 3), DataLoader(TensorDataset(x, shift), 4))
