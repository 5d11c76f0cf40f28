"""LeNet-300-100, on which most papers about sparse training begin."""

import math
from collections import OrderedDict

from torch import nn


def lenet(num_classes: int, shape: tuple[int, ...]) -> nn.Sequential:
    """Build the fully connected network for inputs whose `shape`, without the batch axis, is given."""
    layers = OrderedDict(
        flatten=nn.Flatten(),
        linear1=nn.Linear(math.prod(shape), 300),
        relu1=nn.ReLU(),
        linear2=nn.Linear(300, 100),
        relu2=nn.ReLU(),
        linear3=nn.Linear(100, num_classes),
    )
    return nn.Sequential(layers)
