"""Separate random streams, so that nothing an operator draws shifts anything else."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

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
def drawing_from(source: torch.Generator) -> Iterator[None]:
    """In the block, torch's default generator on that device continues `source`. This may be captured in a graph."""
    default = default_generator(source.device)
    with ExitStack() as after:
        if source.device.type == "cuda":
            after.callback(default.graphsafe_set_state, default.graphsafe_get_state())
            default.graphsafe_set_state(source)
        else:
            after.callback(default.set_state, default.get_state())
            after.callback(lambda: source.set_state(default.get_state()))
            default.set_state(source.get_state())
        yield


def borrowed(seed: int) -> AbstractContextManager[None]:
    """Draw from the stream `seed` in the block, and leave torch's own stream on the CPU as it was."""
    return drawing_from(torch.Generator().manual_seed(seed))


class OwnStream(nn.Module):
    """Gives a random operator a stream of its own."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self._seed = module, 0
        self._sources: dict[bool, torch.Generator] = {}

    def source(self, device: torch.device) -> torch.Generator:
        if (on_gpu := device.type == "cuda") not in self._sources:
            self._sources[on_gpu] = torch.Generator(device if on_gpu else "cpu").manual_seed(self._seed)
        return self._sources[on_gpu]

    def reseed(self, seed: int) -> None:
        self._seed = seed
        for source in self._sources.values():
            source.manual_seed(seed)

    def forward(self, x: Tensor) -> Tensor:
        with drawing_from(self.source(x.device)):
            pooled: Tensor = self.module(x)
        return pooled
