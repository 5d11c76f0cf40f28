"""Each preset's peer: the same start, data, epochs and optimizer, through another library.

A peer is scored as its own PyTorch model, with quantization simulated; only Paring is held to an exported file.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelPruning
from step_speed import fx_qat
from torch import Tensor, nn
from torch.nn.utils import prune

from paring.formats.nm import nm_mask

Prepared = tuple[nn.Module, list[Callback]]


def block_convs(model: nn.Module) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if "layer" in name and isinstance(module, nn.Conv2d)]


def mask_2to4(model: nn.Module) -> None:
    for conv in block_convs(model):
        prune.custom_from_mask(conv, "weight", nm_mask(conv.weight))


def magnitude_2to4(model: nn.Module, images: Tensor, epochs: int) -> Prepared:
    mask_2to4(model)
    return model, []


def global_magnitude(model: nn.Module, images: Tensor, epochs: int, amount: float) -> Prepared:
    prune.global_unstructured([(conv, "weight") for conv in block_convs(model)], prune.L1Unstructured, amount=amount)
    return model, []


class KeepMasks(Callback):
    """torch.ao's fused modules drop pruning hooks, so the zeros are restored after each step."""

    def __init__(self, model: nn.Module) -> None:
        self.masks = [(conv.weight, nm_mask(conv.weight)) for conv in block_convs(model)]
        self.on_train_batch_end()

    @torch.no_grad()
    def on_train_batch_end(self, *_: object) -> None:
        for weight, mask in self.masks:
            weight.mul_(mask)


def torch_ao(model: nn.Module, images: Tensor, epochs: int) -> Prepared:
    model = fx_qat(model, images)
    return model, [KeepMasks(model)]


def lightning_pruning(model: nn.Module, images: Tensor, epochs: int) -> Prepared:
    """It prunes between epochs: here on a cubic schedule that reaches 90% with two epochs to spare."""
    steps = max(epochs - 1, 1)
    left = [1 - 0.9 * (1 - (1 - step / steps) ** 3) for step in range(steps + 1)]
    amounts = [1 - after / before for before, after in pairwise(left)]
    callback = ModelPruning(
        "l1_unstructured",
        [(conv, "weight") for conv in block_convs(model)],
        amount=lambda epoch: amounts[epoch + 1] if epoch + 1 < steps else None,
        use_lottery_ticket_hypothesis=False,
    )
    callback.apply_pruning(amounts[0])
    return model, [callback]


def halved_channels(model: nn.Module, images: Tensor, epochs: int) -> Prepared:
    """Remove half of each block's inner channels by their L1 norms. The padded shortcuts fix all other widths."""
    import torch_pruning

    model.to(memory_format=torch.contiguous_format)
    fixed = [module for name, module in model.named_modules() if name in ("conv1", "linear") or "conv2" in name]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
    torch_pruning.pruner.BasePruner(model, images[:2], importance, pruning_ratio=0.5, ignored_layers=fixed).step()
    return model, []


PEERS: dict[str, tuple[str, Callable[[nn.Module, Tensor, int], Prepared], tuple[float, ...]]] = {
    "cifar10_oneshot_2to4": ("Magnitude masks", magnitude_2to4, (0.0,)),
    "cifar10_oneshot_80": ("`torch.nn.utils.prune`", partial(global_magnitude, amount=0.8), (0.0,)),
    "cifar10_2to4_int8": ("`torch.ao` FX", torch_ao, (0.02,)),
    "cifar10_sparse_90": ("Lightning `ModelPruning`", lightning_pruning, (0.1,)),
    "cifar10_half_macs": ("Torch-Pruning", halved_channels, (0.05,)),
}
"""The peer's name, how to prepare it, and the learning rates that it may choose from on validation data."""
