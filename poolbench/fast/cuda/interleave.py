"""Several trainings in one process. They take turns to hand work to a GPU, which runs it side by side."""

import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy as np
import torch

from poolbench.network.random_streams import drawing_from

Result = TypeVar("Result")


class _Turn:
    """What a training has to itself during its turns: a CUDA stream, and the state of every global generator."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._sources = [torch.Generator(), *([torch.Generator(device)] if self._stream else [])]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    @contextmanager
    def taken(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._stream:
                stack.enter_context(torch.cuda.stream(self._stream))
            for source in self._sources:
                stack.enter_context(drawing_from(source))
            random.setstate(self._python)
            np.random.set_state(self._numpy)
            yield
            self._python, self._numpy = random.getstate(), np.random.get_state()


def interleave(trainings: Sequence[Generator[None, None, Result]], device: torch.device) -> list[Result]:
    """Run each to its end. A turn lasts until it yields."""
    turns, results = {training: _Turn(device) for training in trainings}, {}
    while turns:
        for training, turn in list(turns.items()):
            with turn.taken():
                try:
                    next(training)
                except StopIteration as end:
                    results[training] = end.value
                    del turns[training]
    return [results[training] for training in trainings]
