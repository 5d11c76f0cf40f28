"""The block walker gives each layer what a whole pass would, for a cost that grows with the depth alone."""

import copy
from collections import Counter

import networks
import pytest
import torch
from torch import nn

import paring
from paring.graph import spool
from paring.graph.calls import evaluating
from paring.graph.walker import Walker


class Skipping(nn.Module):
    """Cannot be traced, and carries its first block's output and a keyword to its end."""

    def __init__(self, depth=6):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 3, 1)) for _ in range(depth)
        )
        self.end = nn.Conv2d(6, 3, 1)

    def forward(self, x, **options):
        first = x = self.blocks[0](x)
        for block in self.blocks[1:]:
            y = block(x)
            y += x
            x = y if y.shape[-1] > 2 else -y
        return self.end(torch.cat([first, x], 1))


class Stash(nn.Sequential):
    def forward(self, x):
        self.kept = super().forward(x)
        return self.kept * 2


class Stashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = Stash(nn.Conv2d(3, 3, 1)), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.third(self.second(self.first(x)) + self.first.kept)


class BySize(Skipping):
    def forward(self, x):
        return super().forward(x) if len(x) < 5 else self.end(self.blocks[2](x).repeat(1, 2, 1, 1))


class Levels(nn.Sequential):
    def forward(self, x):
        return [(x := layer(x), torch.ones(len(x), dtype=torch.bool)) for layer in self]


class LastLevel(nn.Module):
    """As DETR does, it takes the last of a backbone's levels, and looks at the values of its mask."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = (kind(*(nn.Conv2d(3, 3, 1) for _ in range(3))) for kind in (Levels, nn.Sequential))

    def forward(self, x):
        x, mask = self.backbone(x)[-1]
        return self.head(x if mask.all() else -x)


def rewired():
    paring.quantize(model := networks.hard_gated(), placement="auto")
    paring.calibrate(model, [torch.randn(8, 3, 8, 8)])
    return model


def inputs_of(model, name, batches):
    seen = []
    hook = model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
    for batch in batches:
        model(batch)
    hook.remove()
    return seen


def layers_of(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)}


@pytest.mark.parametrize(
    "make",
    [
        networks.Residual,
        networks.Mobile,
        networks.Shared,
        networks.Branching,
        Skipping,
        Stashing,
        BySize,
        LastLevel,
        rewired,
    ],
)
def test_each_layer_gets_the_inputs_of_the_model_as_changed_so_far(make, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 4096)
    model, batches = make().eval(), [torch.randn(size, 3, 8, 8) for size in (4, 5, 3)]
    twin = copy.deepcopy(model)
    with evaluating(model):
        walker = Walker(model, batches, layers_of(model).values())
        for name, layer in layers_of(model).items():
            torch.testing.assert_close([given.args[0] for given in walker.calls(layer)], inputs_of(twin, name, batches))
            for changed in (model, twin) if name != "second.0" else ():  # whose weight an earlier layer shares
                changed.get_submodule(name).weight.mul_(1.1)
    assert not any("forward" in vars(module) for module in list(model.modules())[1:])


@pytest.mark.parametrize("make", [lambda: Skipping(30), networks.Residual, LastLevel, rewired])
def test_each_layer_runs_once_on_each_batch(make, monkeypatch):
    model, batches, runs = make().eval(), [torch.randn(4, 3, 8, 8)] * 3, Counter()
    original = nn.Conv2d._conv_forward
    with evaluating(model):
        walker = Walker(model, batches, layers_of(model).values())
        monkeypatch.setattr(
            nn.Conv2d, "_conv_forward", lambda self, *args: runs.update([self]) or original(self, *args)
        )
        for layer in layers_of(model).values():
            assert len(list(walker.calls(layer))) == 3
            assert max(len(state.held) for state in walker.states) <= 4
    assert set(runs.values()) == {3}
