"""A training step as a CUDA graph, which launches all its kernels in one call."""

import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from poolbench.errors import CaptureError, describe

_CHECKED_STEPS = 3


def can_capture(device: str) -> bool:
    return device == "cuda"


def record(step: Callable[[], Tensor], sources: Sequence[torch.Generator]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """The graph of `step`, and the tensor that each replay fills.

    The graph has a memory pool of its own. It is captured on the current stream, which must be the cohort's own:
    cuBLAS keeps a workspace for each stream, and graphs that run at once must not share one.
    """
    gc.collect()  # freeing GPU memory during a capture would spoil it
    graph = torch.cuda.CUDAGraph()
    # Newer versions of torch find the generators themselves. There this method only warns, and it is to be removed.
    if register := getattr(graph, "register_generator_state", None):
        with warnings.catch_warnings(action="ignore"):
            for source in sources:
                register(source)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = step()
    return graph, result


class CapturedStep:
    """`step` as a graph, for batches of the shape of `batch`. `restart` puts back the weights and random streams.

    The graph must do what `step` does, over a few steps on changing batches.
    """

    def __init__(
        self,
        step: Callable[[Tensor, Tensor], Tensor],
        batch: tuple[Tensor, Tensor],
        sources: Sequence[torch.Generator],
        restart: Callable[[], None],
    ) -> None:
        self._images, self._targets = (each.clone() for each in batch)

        def some_steps(run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            restart()
            return torch.stack([run(*(each.roll(shift, 0) for each in batch)) for shift in range(_CHECKED_STEPS)])

        expected = some_steps(step)  # this also builds every kernel and workspace
        try:
            self._graph, self._scores = record(partial(step, self._images, self._targets), sources)
            found = some_steps(self)
        except Exception as error:
            raise CaptureError(describe(error)) from error
        if not torch.allclose(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True):
            self.close()
            raise CaptureError("replayed, a step computes something else")

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        self._images.copy_(images)
        self._targets.copy_(targets)
        self._graph.replay()
        return self._scores.clone()

    def close(self) -> None:
        """Destroy the graph now, before another is captured on its stream.

        Destroying a graph frees its stream's cuBLAS workspaces, whose addresses a newer graph on that stream would
        hold (pytorch/pytorch#193402).
        """
        if self._scores.is_cuda:
            torch.cuda.current_stream().synchronize()
        self._graph.reset()
