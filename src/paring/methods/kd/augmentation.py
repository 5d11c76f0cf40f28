"""New images for a teacher to label. A model that sees few images soon agrees with it on those alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.trees import first_tensor


def describes_images(model: nn.Module, example: Inputs) -> bool:
    """Whether it gives one vector for each image. Boxes and masks would have to move with the pixels."""
    if not isinstance(example, Tensor) or example.dim() != 4 or not example.is_floating_point():
        return False
    with evaluating(model):
        return first_tensor(call(model, example)).dim() == 2


def zoomed_and_blended(images: Tensor, strength: float) -> Tensor:
    """Each image loses up to `strength` of its sides, and takes up to that share of another (Zhang et al., 2018)."""
    cropped, across, down, share = torch.rand(4, len(images), device=images.device)
    cropped, window = cropped * strength, images.new_zeros(len(images), 2, 3)
    window[:, 0, 0] = window[:, 1, 1] = 1 - cropped
    window[:, 0, 2], window[:, 1, 2] = (2 * across - 1) * cropped, (2 * down - 1) * cropped
    with torch.autocast(images.device.type, enabled=False):  # bfloat16 could not tell neighbouring pixels apart
        grid = F.affine_grid(window, list(images.shape), align_corners=False)
        zoomed = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    blended = zoomed.lerp(zoomed.roll(1, 0), (share * strength).to(images.dtype).view(-1, 1, 1, 1))
    return torch.empty_like(images).copy_(blended)  # in the same memory layout
