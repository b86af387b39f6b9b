"""A pooling layer as researchers write them, which knows nothing of poolbench."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MixPool(nn.Module):
    """A learned mix of max and average pooling for each channel."""

    def __init__(self, channels: int, kernel_size: int, ceil_mode: bool = False) -> None:
        super().__init__()
        self.kernel_size, self.ceil_mode = kernel_size, ceil_mode
        self.logit = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        share = self.logit.sigmoid()
        peak = F.max_pool2d(x, self.kernel_size, ceil_mode=self.ceil_mode)
        return share * peak + (1 - share) * F.avg_pool2d(x, self.kernel_size, ceil_mode=self.ceil_mode)
