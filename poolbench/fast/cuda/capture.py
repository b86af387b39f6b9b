"""A training step as a CUDA graph, which launches all its kernels in one call."""

import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from poolbench.errors import CaptureError, describe

Step = Callable[[Tensor, Tensor], Tensor]

_TRIAL_STEPS = 3


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def record(step: Callable[[], Tensor], sources: Sequence[torch.Generator]) -> tuple[Callable[[], None], Tensor]:
    """What replays `step`, and the tensor that each replay fills.

    The graph has a memory pool of its own. It is captured on the current stream, which must be the cohort's own:
    cuBLAS keeps a workspace for each stream, and graphs that run at once must not share one.
    """
    gc.collect()  # freeing an older graph during a capture would spoil it
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"):  # newer versions of torch find the generators themselves
        for source in sources:
            graph.register_generator_state(source)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = step()
    return graph.replay, result


class Undo:
    """Puts back, as they are now, some tensors and the modules' buffers and attributes."""

    def __init__(self, tensors: Sequence[Tensor], modules: Sequence[nn.Module]) -> None:
        buffers = [each for module in modules for each in module.buffers(recurse=False)]
        self._tensors = [(each, each.detach().clone()) for each in (*tensors, *buffers)]
        self._names = [(names, dict(names)) for module in modules for names in (vars(module), module._buffers)]

    @torch.no_grad()
    def __call__(self) -> None:
        for tensor, saved in self._tensors:
            tensor.copy_(saved)
        for names, before in self._names:
            names.update(before)


def capture(
    step: Step, batch: tuple[Tensor, Tensor], sources: Sequence[torch.Generator], restart: Callable[[], None]
) -> Step:
    """`step` as a graph, for batches of the shape of `batch`. `restart` puts back the weights and random streams.

    The graph must do what `step` does, over a few steps on changing batches.
    """
    images, targets = (each.clone() for each in batch)

    def fed(run: Callable[[], Tensor], next_images: Tensor, next_targets: Tensor) -> Tensor:
        images.copy_(next_images)
        targets.copy_(next_targets)
        return run().clone()

    def attempt(run: Callable[[], Tensor]) -> Tensor:
        restart()
        return torch.stack([fed(run, *(each.roll(shift, 0) for each in batch)) for shift in range(_TRIAL_STEPS)])

    def replayed() -> Tensor:
        replay()
        return scores

    plain = partial(step, images, targets)
    expected = attempt(plain)  # this also builds every kernel and workspace
    try:
        replay, scores = record(plain, sources)
    except RuntimeError as error:
        raise CaptureError(describe(error)) from error
    if not torch.allclose(attempt(replayed), expected, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise CaptureError("replayed, a step computes something else")
    return partial(fed, replayed)
