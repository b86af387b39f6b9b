"""Changes to whole batches of N×C×H×W images in 0…1, on their device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from poolbench.recipe.sections import Augment

DRAWS = 6
"""Uniform numbers for each image: the flip, the crop's place (2), the angle and the shift (2)."""


def fit(x: Tensor, size: int | None) -> Tensor:
    """Images a little too small are padded with black, as MNIST is for LeNet-5; others are resized."""
    height, width = x.shape[2:]
    if size is None or height == width == size:
        return x
    if all(7 * size <= 8 * side <= 8 * size for side in (height, width)):
        left, top = (size - width) // 2, (size - height) // 2
        return F.pad(x, (left, size - width - left, top, size - height - top))
    return F.interpolate(x, (size, size), mode="bilinear", antialias=max(height, width) > size)


def translate(x: Tensor, offsets: Tensor) -> Tensor:
    """Move each image by whole pixels (N×2: down, right), repeating its edge."""
    count, _, height, width = x.shape
    rows = (torch.arange(height, device=x.device) - offsets[:, :1]).clamp(0, height - 1)
    columns = (torch.arange(width, device=x.device) - offsets[:, 1:]).clamp(0, width - 1)
    images = torch.arange(count, device=x.device)
    return x.permute(0, 2, 3, 1)[images[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def augment(x: Tensor, draws: Tensor, wanted: Augment) -> Tensor:
    if wanted.flip:
        x = torch.where(draws[:, 0, None, None, None] < 0.5, x.flip(3), x)
    if wanted.crop:
        offsets = (draws[:, 1:3] * (2 * wanted.crop + 1)).long() - wanted.crop
        x = translate(F.pad(x, (1, 1, 1, 1)), offsets)[:, :, 1:-1, 1:-1]
    if wanted.rotate or wanted.shift:
        angle, right, down = (2 * draws[:, 3:].to(x.dtype) - 1).unbind(1)
        angle, aspect = angle * math.radians(wanted.rotate), x.shape[2] / x.shape[3]
        cos, sin, reach = angle.cos(), angle.sin(), 2 * wanted.shift  # the grid spans −1…1
        matrix = torch.stack([cos, -sin * aspect, right * reach, sin / aspect, cos, down * reach], 1).view(-1, 2, 3)
        grid = F.affine_grid(matrix, list(x.shape), align_corners=False)
        x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    return x
