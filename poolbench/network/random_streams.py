"""Separate random streams, so that nothing an operator draws shifts anything else."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from poolbench.files import digest

CPU = torch.device("cpu")


def stream_seed(*names: object) -> int:
    """The seed of the stream with this name."""
    return int(digest(names)[:8], 16)


def generator(*names: object) -> torch.Generator:
    return torch.Generator().manual_seed(stream_seed(*names))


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


class RandomState(NamedTuple):
    """The state of the global generators. It changes whenever one of them draws a number."""

    torch_cpu: bytes
    torch_device: bytes
    python: tuple[Any, ...]
    numpy: tuple[Any, ...]

    @classmethod
    def now(cls, device: torch.device = CPU) -> "RandomState":
        host, own = (source.get_state().numpy().tobytes() for source in map(default_generator, (CPU, device)))
        kind, keys, *rest = np.random.get_state()
        return cls(host, own, random.getstate(), (kind, np.asarray(keys).tobytes(), *rest))

    def restore(self, device: torch.device = CPU) -> None:
        for where, state in ((CPU, self.torch_cpu), (device, self.torch_device)):
            default_generator(where).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        random.setstate(self.python)
        kind, keys, position, has_gauss, gauss = self.numpy
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))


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
