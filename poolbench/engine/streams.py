"""Separate random streams, so that nothing an operator draws shifts anything else."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from poolbench.files import digest


def stream(*names: object) -> int:
    """The seed of the stream with this name."""
    return int(digest(names)[:8], 16)


def generator(*names: object) -> torch.Generator:
    return torch.Generator().manual_seed(stream(*names))


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def seed_everything(seed: int, device: torch.device) -> None:
    for source in (torch.default_generator, default_generator(device)):
        source.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def borrowed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Draw from the stream `seed` in the block, and leave torch's own stream as it was."""
    source = default_generator(device) if device else torch.default_generator
    state = source.get_state()
    source.manual_seed(seed)
    try:
        yield
    finally:
        source.set_state(state)


class OwnStream(nn.Module):
    """Gives a random operator a stream of its own."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.position = module, 0

    def forward(self, x: Tensor) -> Tensor:
        self.position += 1
        with borrowed(self.position, x.device):
            pooled: Tensor = self.module(x)
        return pooled
