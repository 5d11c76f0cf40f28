import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import paring
from paring.targets.kernels import kernels_of


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_kernels_macs_are_those_that_torch_counts(kind):
    model, x = nn.Sequential(kind(8, 12, 2, stride=2, groups=2)), torch.randn(1, 8, 4, 4)
    with FlopCounterMode(display=False) as counter:
        model(x)
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x])
    ((kernel,),) = kernels_of(model, x).values()
    assert 2 * kernel.macs == counter.get_total_flops()
