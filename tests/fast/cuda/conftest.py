"""These tests run on a GPU, and on a CPU against an imitation of a CUDA graph."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from poolbench.fast.convolutions import products
from poolbench.fast.cuda import capture
from poolbench.fast.kernels import launching
from poolbench.network import random_streams as streams
from poolbench.study import cohorts, preflight


class Tape(TorchDispatchMode):
    """As a graph does, it runs the same operations on the same memory again, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))

        def again():
            fresh = tree_leaves(func(*args, **(kwargs or {})))
            for old, new in zip(tree_leaves(result), fresh, strict=True) if not func._schema.is_mutable else ():
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return result

    @torch.no_grad()
    def replay(self):
        for call in self.calls:
            call()

    def reset(self):
        self.calls = None


def imitated_record(step, sources):
    tape, built, drawing_from = Tape(), launching._built, streams.drawing_from

    def taped_kernel(*key):
        return lambda tensors: (tape.calls.append(partial(built(*key), tensors)), built(*key)(tensors))

    @contextmanager
    def taped_stream(source):
        assert any(source is each for each in sources)
        entered = []
        tape.calls.append(lambda: (entered.append(drawing_from(source)), entered[-1].__enter__()))
        yield
        tape.calls.append(lambda: entered.pop().__exit__(None, None, None))

    with pytest.MonkeyPatch.context() as patch, tape:
        patch.setattr(launching, "_built", taped_kernel)
        patch.setattr(streams, "drawing_from", taped_stream)
        result = step()
    return tape, result


@pytest.fixture(params=["imitation", "cuda"])
def gpu(request, monkeypatch):
    """The device to ask for."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    monkeypatch.setattr(capture, "can_capture", lambda device: True)
    monkeypatch.setattr(capture, "record", imitated_record)
    monkeypatch.setattr(products, "serves", lambda x: False)  # as on a GPU
    monkeypatch.setitem(cohorts._MOST_SIDE_BY_SIDE, "cpu", cohorts._MOST_SIDE_BY_SIDE["cuda"])
    monkeypatch.setattr(
        "poolbench.study.stages.run_preflight", lambda *given: preflight.run_preflight(*given[:-1], True)
    )
    return "cpu"


@pytest.fixture
def graphs(gpu, monkeypatch):
    """How often each graph has been replayed."""
    counts, record = [], capture.record

    def counting(*given):
        (graph, result), number = record(*given), len(counts)
        counts.append(0)

        def counted():
            counts[number] += 1
            graph.replay()

        return SimpleNamespace(replay=counted, reset=graph.reset), result

    monkeypatch.setattr(capture, "record", counting)
    return counts
